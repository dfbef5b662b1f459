//! Stopping a call from another thread. The shipped file is compiled here with loom's atomics.

#[path = "../../../std-shell/src/traps/stop.rs"]
mod stop;
mod timer;

use std::sync::Arc;

use loom::thread::{self, JoinHandle};

use stop::{Request, begin_call, end_call};
use timer::{State, Timer};

fn model(story: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(move || {
        assert_eq!(Timer.state(), State::Idle);
        story();
    });
}

fn stopper(request: &Arc<Request>) -> JoinHandle<()> {
    let request = request.clone();
    thread::spawn(move || request.stop())
}

#[test]
fn a_stop_keeps_a_call_from_starting_or_starts_its_timer() {
    model(|| {
        let request = Arc::default();
        let stopper = stopper(&request);
        begin_call(Timer, Some(&request), false);
        let has_started = !request.is_stopped();
        stopper.join().unwrap();
        assert!(!has_started || Timer.state() == State::Ticking);
    });
}

#[test]
fn after_a_call_its_stoppers_leave_the_timer_alone() {
    model(|| {
        let request = Arc::default();
        let stoppers = [stopper(&request), stopper(&request)];
        begin_call(Timer, Some(&request), false);
        end_call(Timer, Some(&request), false, || false);
        assert_eq!(Timer.set(State::Deleted), State::Idle);
        stoppers.into_iter().for_each(|stopper| stopper.join().unwrap());
    });
}

#[test]
fn the_end_of_an_inner_call_does_not_lose_the_stop_of_an_outer_one() {
    model(|| {
        let outer = Arc::<Request>::default();
        begin_call(Timer, Some(&outer), false);
        let stopper = stopper(&outer);
        begin_call(Timer, None, true);
        end_call(Timer, None, true, || outer.is_stopped());
        stopper.join().unwrap();
        assert_eq!(Timer.state(), State::Ticking);
    });
}
