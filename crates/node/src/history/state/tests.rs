use super::*;

fn launched() -> State {
    let mut state = State { keeps_states: true, ..State::default() };
    state.restart(Some(Launched { checkpoint: "launched".into(), at: Instant::now() }));
    state.load(RecentSteps::default());
    state
}

fn begin(state: &mut State) -> u64 {
    let known = state.known_before(state.captures, true);
    let before = known.unwrap_or_else(|| state.before_or_request(false));
    let (summary, command_id) = (String::new(), Some(String::new()));
    let step = NewStep { kind: StepKind::Command, summary, key_id: None, command_id };
    state.begin(step, 1, before).unwrap()
}

fn end(state: &mut State, n: u64, changed: bool) {
    let activity = Some(Activity { unsaved: changed, ..Activity::default() });
    state.end(n, Ending { changed, activity, ..Ending::default() });
}

fn capture(state: &mut State, id: &str) {
    state.capture_begins();
    state.capture_stopped(&id.into(), true);
    state.capture_ended(true);
}

fn states(state: &State, n: u64) -> (Option<&str>, Option<&str>) {
    let StepRecord { before, after, .. } = &state.steps[&n].record;
    (before.as_deref(), after.as_deref())
}

#[test]
fn steps_that_overlap_share_a_checkpoint_once_the_last_has_ended() {
    let mut state = launched();
    let (first, second) = (begin(&mut state), begin(&mut state));
    end(&mut state, first, true);
    assert!(!state.wants_capture());
    end(&mut state, second, true);
    assert!(state.wants_capture());
    capture(&mut state, "shared");
    let both = (Some("launched"), Some("shared"));
    assert_eq!([states(&state, first), states(&state, second)], [both; 2]);
}

#[test]
fn a_step_that_ends_while_the_guest_is_being_stopped_gets_a_later_checkpoint() {
    let mut state = launched();
    let n = begin(&mut state);
    state.capture_begins();
    end(&mut state, n, true);
    state.capture_stopped(&"too-early".into(), true);
    assert!(!state.is_steady());
    capture(&mut state, "late-enough");
    assert_eq!(states(&state, n).1, Some("late-enough"));
}

#[test]
fn after_a_failed_capture_no_older_state_stands_in() {
    let mut state = launched();
    let n = begin(&mut state);
    end(&mut state, n, true);
    let waiting_since = state.captures;
    state.capture_begins();
    state.capture_ended(false);
    assert_eq!(state.known_before(waiting_since, true), Some(None));
    assert_eq!(state.before_or_request(false), None);
    assert!(state.wants_capture());
}

#[test]
fn a_job_that_the_basis_lacks_is_captured_before_the_next_step() {
    let mut state = launched();
    let job = begin(&mut state);
    state.follow(job);
    assert_eq!(state.before_or_request(false), None);
    capture(&mut state, "with-job");
    assert_eq!(state.before_or_request(false).as_deref(), Some("with-job"));
}

#[tokio::test(start_paused = true)]
async fn only_a_step_right_after_the_launch_needs_no_word_from_the_guest() {
    let state = launched();
    assert_eq!(state.known_before(state.captures, true), Some(Some("launched".into())));
    tokio::time::advance(FRESH_TIME).await;
    assert_eq!(state.known_before(state.captures, true), None);
}

#[test]
fn a_flood_of_requests_is_cut_and_says_so() {
    let mut state = launched();
    let n = begin(&mut state);
    let to_port = |port| Outside { host: "example.com".into(), port, ..Outside::default() };
    let news = (0..1000).filter(|port| state.note_outside(&to_port(port / 2))).count();
    let details = &state.steps[&n].record.details;
    assert_eq!((news, details.outside.len(), details.outside_truncated), (101, 100, true));
}
