#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    warren_gateway::fuzzing::dns(bytes);
});
