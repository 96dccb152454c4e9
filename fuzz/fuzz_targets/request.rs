#![no_main]

libfuzzer_sys::fuzz_target!(|input: (&str, Vec<(&str, &str)>)| {
    warren_gateway::fuzzing::request(input.0, &input.1);
});
