//! Which of a row of states to test next. The last is the present.

use std::ops::RangeInclusive;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Untested,
    Passes,
    Fails,
    Gone,
}

#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Test(usize),
    /// One of these is the first state that fails. There are several if those between are gone.
    Found(RangeInclusive<usize>),
    PassesNow,
    NeverPasses,
}

pub(super) fn next(states: &[Verdict]) -> Next {
    let first = |verdict, from: usize| (from..states.len()).find(|at| states[*at] == verdict);
    let untested =
        |from, to| Vec::from_iter((from..to).filter(|at| states[*at] == Verdict::Untested));
    match states.last() {
        Some(Verdict::Untested) => return Next::Test(states.len() - 1),
        Some(Verdict::Passes) => return Next::PassesNow,
        _ => {}
    }
    let passes = states.iter().rposition(|verdict| *verdict == Verdict::Passes);
    let from = passes.map_or(0, |at| at + 1);
    let fails = first(Verdict::Fails, from).unwrap_or(states.len());
    let between = untested(from, fails);
    match (between.get(between.len() / 2), passes) {
        (Some(middle), _) => Next::Test(*middle),
        (None, Some(_)) => Next::Found(from..=fails),
        // The first steps may set up what the test needs, so it can fail both early and late.
        (None, None) => untested(0, states.len()).pop().map_or(Next::NeverPasses, Next::Test),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the result, and the number of tests.
    fn search(count: usize, verdict: impl Fn(usize) -> Verdict) -> (Next, usize) {
        let mut states = vec![Verdict::Untested; count];
        for tests in 0.. {
            match next(&states) {
                Next::Test(at) => states[at] = verdict(at),
                result => return (result, tests),
            }
        }
        unreachable!()
    }

    fn passing(good: std::ops::Range<usize>) -> impl Fn(usize) -> Verdict {
        move |at| if good.contains(&at) { Verdict::Passes } else { Verdict::Fails }
    }

    #[test]
    fn the_break_is_found_in_few_tests_and_even_after_steps_that_set_up() {
        for broken in 1..31 {
            let (found, tests) = search(31, passing(0..broken));
            assert!(found == Next::Found(broken..=broken) && tests <= 6, "{broken}");
            for ready in 1..broken {
                assert_eq!(search(31, passing(ready..broken)).0, Next::Found(broken..=broken));
            }
        }
    }

    #[test]
    fn no_single_step_is_blamed_without_proof() {
        assert_eq!(search(9, passing(0..9)).0, Next::PassesNow);
        assert_eq!(search(9, passing(0..0)).0, Next::NeverPasses);
        let thinned = |at| if (3..6).contains(&at) { Verdict::Gone } else { passing(0..4)(at) };
        assert_eq!(search(9, thinned).0, Next::Found(3..=6));
    }
}
