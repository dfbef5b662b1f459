//! When the server sleeps on the signal, and when it polls.

use core::cell::Cell;

use super::*;
use crate::platform::Signal;

#[derive(Debug, PartialEq)]
enum Idled {
    Slept,
    Polled(Duration),
}

const SHORTEST: Idled = Idled::Polled(Duration::from_micros(50));

impl Rig {
    /// Polls until there is no work, and rests. If it sleeps, `meanwhile` is given the timeout.
    fn rest_with(&mut self, meanwhile: impl FnOnce(&FakeSignal, Duration)) -> Idled {
        while self.server.poll() {}
        let (before, has_slept) = (self.signal.now(), Cell::new(false));
        self.server.rest(&*self.signal, |_, timeout| {
            has_slept.set(true);
            meanwhile(&self.signal, timeout);
            false
        });
        if has_slept.get() { Idled::Slept } else { Idled::Polled(self.signal.now() - before) }
    }

    fn rest(&mut self) -> Idled {
        self.rest_with(|_, timeout| assert_eq!(timeout, Duration::from_millis(250)))
    }

    /// The tenths of a second for which it polls before it sleeps again.
    fn tenths_of_polling(&mut self) -> u128 {
        let start = self.signal.now();
        assert!((0..1000).any(|_| self.rest() == Idled::Slept), "it never sleeps");
        (self.signal.now() - start).as_millis() / 100
    }
}

#[test]
fn the_count_falls_only_when_the_server_rests() {
    let mut rig = Rig::new();
    let image = rig.load(1, 1);
    for rings in 1..=3 {
        post(&image, NOTE, 0);
        assert_eq!((rig.server.poll(), rig.signal.count()), (true, rings));
    }
    assert_eq!((rig.rest(), rig.signal.count()), (Idled::Slept, 0));
}

#[test]
fn the_poll_interval_grows_while_a_wave_has_rung_and_not_sent() {
    let mut rig = Rig::new();
    let image = rig.load(2, 1);
    let client = image.client();
    let mut call = client.try_open(NOTE, LANE_0).unwrap();
    let intervals = Vec::from_iter((0..100).map(|_| rig.rest()));
    assert_eq!(
        (&intervals[0], &intervals[99]),
        (&SHORTEST, &Idled::Polled(Duration::from_millis(10)))
    );

    post(&image, NOTE, 0);
    assert_eq!(rig.rest(), SHORTEST);
    send_first(&mut call, 0);
    assert_eq!(rig.rest(), Idled::Slept);
}

#[test]
fn the_rest_of_an_unhandled_request_is_waited_for_though_it_never_rings() {
    let mut rig = Rig::new();
    let image = rig.load(1, 1);
    let client = image.client();
    let mut call = client.try_open(UNKNOWN, LANE_0).unwrap();
    send_first(&mut call, 0);
    assert_eq!((rig.rest(), rig.signal.count()), (SHORTEST, 0));

    rig.run(call.exchange().send(|_| [0; 8]));
    assert_eq!((rig.tenths_of_polling(), rig.signal.count()), (10, 0));
}

/// As the clients of early 2026 do, which take their own ring off.
#[test]
fn a_count_that_is_too_low_is_corrected_and_distrusted() {
    let mut rig = Rig::new();
    post(&rig.load(1, 1), NOTE, 0);
    rig.signal.subtract(3);
    assert_eq!((rig.tenths_of_polling(), rig.signal.count()), (10, 0));
}

/// Another server on the signal may have cleared the count.
#[test]
fn an_open_exchange_is_polled_whatever_the_count() {
    let mut rig = Rig::new();
    post(&rig.load(1, 1), SINK, 57);
    rig.signal.subtract(1);
    assert_eq!(rig.rest(), SHORTEST);
}

#[test]
fn a_dropped_interrupt_costs_one_timeout_and_then_the_server_polls() {
    let mut rig = Rig::new();
    let image = rig.load(1, 1);
    rig.rest_with(|_, _| post(&image, NOTE, 0));
    rig.rest_with(|signal, timeout| signal.wait(timeout));
    assert_eq!(rig.rest(), Idled::Slept);

    rig.rest_with(|signal, timeout| (post(&image, NOTE, 0), signal.wait(timeout)).1);
    assert_eq!((rig.tenths_of_polling(), rig.take_seen().len()), (10, 2));
}

#[test]
fn images_on_two_signals_are_polled() {
    let mut rig = Rig::new();
    let geometry = Geometry::new(Layout::V2, 1, 1).unwrap();
    rig.load(1, 1);
    let other = rig.attach(&FakeImage::new(geometry, Some(Arc::new(FakeSignal::default()))));
    assert_eq!(rig.rest(), SHORTEST);
    rig.server.detach(other.unwrap()).unwrap();
    assert_eq!(rig.rest(), Idled::Slept);
}

#[test]
fn a_drain_gives_up_after_its_patience_and_only_on_the_chosen_image() {
    let mut rig = Rig::new();
    let [stalled, healthy] = [(); 2].map(|()| rig.image(1, 1));
    let [stalled_id, healthy_id] = [&stalled, &healthy].map(|image| rig.attach(image).unwrap());
    post(&stalled, SINK, 57);
    assert_eq!(rig.server.drain(Some(healthy_id), &*rig.signal), Ok(()));
    assert_eq!(rig.server.drain(Some(stalled_id), &*rig.signal), Err(StallError));
    assert_eq!(rig.signal.now(), Duration::from_secs(10));

    rig.server.detach(stalled_id).unwrap();
    assert_eq!((stalled.has_buffer(), rig.rest()), (false, Idled::Slept));
}
