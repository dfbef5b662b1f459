//! Calls as futures, on executors that are a few lines long.

use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use jitport::controller::{ControllerError, InputBuffer, Pending, Remote};
use jitport::{Addr, Cause};
use jitport_cranelift::{IsolatedCall, IsolatedModule, JitError};
use jitport_tests::emulator::{own_executor, rounds};
use jitport_tests::harness::{Outcome, Trial};
use jitport_tests::{sanitizer, tests};

use crate::common::{DIVIDES, LOADS, SPINS, call, crashed, finalized, gate, module, value};
use crate::ir::{adds, calls};

pub(crate) fn tests() -> Vec<Trial> {
    tests![
        one_thread_awaits_a_thousand_calls,
        the_controllers_own_calls_are_awaited,
        a_deadline_and_a_death_wake_their_tasks,
        a_dropped_future_is_cancelled_and_lets_go_of_its_waker,
        a_waker_may_drop_its_future,
    ]
}

/// Says which future to poll.
struct Signal(usize, mpsc::Sender<usize>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

/// Polls each future once, and then only when it has been woken.
fn join<F: Future + Unpin>(mut futures: Vec<F>) -> Vec<F::Output> {
    let (sender, woken) = mpsc::channel();
    let mut outputs = Vec::from_iter(futures.iter().map(|_| None));
    let mut turns = (0..futures.len()).chain(&woken);
    while outputs.iter().any(Option::is_none) {
        let index = turns.next().unwrap();
        let waker = Waker::from(Arc::new(Signal(index, sender.clone())));
        if outputs[index].is_none()
            && let Poll::Ready(output) = poll(&mut futures[index], &waker)
        {
            outputs[index] = Some(output);
        }
    }
    outputs.into_iter().flatten().collect()
}

fn poll<F: Future + Unpin>(future: &mut F, waker: &Waker) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(waker))
}

fn one_thread_awaits_a_thousand_calls() -> Outcome {
    fn is_for_any_executor(_: &(impl Future + Send + Sync + 'static)) {}
    let mut module = module();
    let id = finalized(&mut module, "divide", DIVIDES);
    let (divide, divisors) = (module.function(id).unwrap(), 0..rounds(1000) as i64);
    let calls = Vec::from_iter(divisors.clone().map(|it| divide.start(&[it.into()]).unwrap()));
    is_for_any_executor(&calls[0]);
    // A thread that waits meanwhile must not take the tasks' reader away for good.
    let outcomes = std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(call(&module, id, 5), 20));
        join(calls)
    });
    for (divisor, outcome) in divisors.zip(outcomes) {
        assert_eq!(value(outcome).ok(), 100i64.checked_div(divisor));
    }
    Ok(())
}

fn the_controllers_own_calls_are_awaited() -> Outcome {
    fn start(executor: &Remote, function: Addr, argument: i32) -> Pending<i32> {
        let run = executor.symbol("__llvm_orc_bootstrap_run_as_int_function_wrapper").unwrap();
        executor.start(run, (function, argument)).unwrap()
    }
    let executor = own_executor().spawn().unwrap();
    let [abs, sleep] =
        ["abs", "sleep"].map(|name| executor.process().unwrap().lookup(name).unwrap().unwrap());
    let results = join((0..100).map(|number| start(&executor, abs, -number)).collect());
    assert!(results.into_iter().map(Result::unwrap).eq(0..100));

    let (mut endless, (sender, woken)) = (start(&executor, sleep, 3600), mpsc::channel());
    assert!(poll(&mut endless, &Arc::new(Signal(0, sender)).into()).is_pending());
    executor.interrupt();
    woken.recv().unwrap();
    assert!(matches!(join(vec![endless])[..], [Err(ControllerError::Interrupted)]));
    Ok(())
}

fn a_deadline_and_a_death_wake_their_tasks() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let mut module = module();
    let gate = gate(&mut module);
    let [spin, waits] = [("spin", SPINS), ("waits", &calls("gate"))].map(|(name, text)| {
        let id = finalized(&mut module, name, text);
        move |module: &IsolatedModule| module.function(id).unwrap().start(&[0i64.into()]).unwrap()
    });
    let (limit, stuck) = (Duration::from_millis(10), waits(&module));
    gate.arrivals.recv().unwrap();
    for outcome in join(vec![spin(&module).timeout(limit), stuck.timeout(limit)]) {
        assert_eq!(crashed(outcome).cause(), Some(Cause::CallTimeout(limit)));
    }
    drop(gate);

    let (mut calls, (sender, woken)) = (vec![spin(&module), spin(&module)], mpsc::channel());
    assert!(poll(&mut calls[0], &Arc::new(Signal(0, sender)).into()).is_pending());
    module.executor().unwrap().interrupt();
    woken.recv().unwrap();
    assert!(join(calls).iter().all(|outcome| matches!(outcome, Err(JitError::Bystander(_)))));
    Ok(())
}

fn a_dropped_future_is_cancelled_and_lets_go_of_its_waker() -> Outcome {
    sanitizer::rule_out_thread("a signal to reach a loop at once")?;
    let mut module = module();
    let id = finalized(&mut module, "spin", SPINS);
    let mut future = module.function(id).unwrap().start(&[0i64.into()]).unwrap();
    let signal = Arc::new(Signal(0, mpsc::channel().0));
    assert!(poll(&mut future, &Arc::clone(&signal).into()).is_pending());
    assert!(Arc::strong_count(&signal) > 1);
    drop(future);
    assert_eq!(Arc::strong_count(&signal), 1);

    // A mapping is kept for as long as a dropped call runs.
    let loads = finalized(&mut module, "loads", LOADS);
    let buffer = InputBuffer::new(8).unwrap();
    let addr = buffer.share(&module.executor().unwrap()).unwrap().addr().unwrap();
    while module.call(loads, &[(addr.get() as i64).into()]).is_ok() {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// As when an async runtime has shut down, and the waker is the last owner of its task.
fn a_waker_may_drop_its_future() -> Outcome {
    struct Owner(Mutex<Option<IsolatedCall>>, mpsc::Sender<()>);
    impl Wake for Owner {
        fn wake(self: Arc<Self>) {
            drop(self.0.lock().unwrap().take());
            self.1.send(()).unwrap();
        }
    }
    let mut module = module();
    let gate = gate(&mut module);
    let (waits, increment) =
        (finalized(&mut module, "waits", &calls("gate")), finalized(&mut module, "inc", &adds(1)));
    let (sender, dropped) = mpsc::channel();
    let future = module.function(waits).unwrap().start(&[0i64.into()]).unwrap();
    let owner = Arc::new(Owner(Mutex::new(Some(future)), sender));
    let waker = Waker::from(Arc::clone(&owner));
    assert!(poll(owner.0.lock().unwrap().as_mut().unwrap(), &waker).is_pending());
    drop(gate);
    dropped.recv().unwrap();
    assert_eq!(call(&module, increment, 1), 2);
    Ok(())
}
