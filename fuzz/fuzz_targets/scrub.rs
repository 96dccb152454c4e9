#![no_main]

libfuzzer_sys::fuzz_target!(|input: (&str, Vec<&[u8]>)| {
    warren_gateway::fuzzing::scrub(input.0, &input.1);
});
