#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    warren_gateway::fuzzing::name(text);
});
