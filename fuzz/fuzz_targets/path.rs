#![no_main]

libfuzzer_sys::fuzz_target!(|input: (&str, &[u8])| {
    warren_gateway::fuzzing::path(input.0, input.1);
});
