#![no_main]

libfuzzer_sys::fuzz_target!(|input: (&[u8], &[u8])| {
    warren_gateway::fuzzing::push(input.0, input.1);
});
