//! A host that runs out of memory.

use super::*;

#[test]
fn an_attach_that_fails_at_any_allocation_leaves_nothing() {
    let mut failures = 0;
    loop {
        let mut rig = Rig::new();
        let image = rig.image(16384, 1);
        rig.platform.fail_after(failures, 12);
        let (outcome, platform) = (rig.attach(&image), rig.platform.clone());
        assert_eq!(image.has_buffer(), outcome.is_ok());
        platform.recover();
        drop(rig);
        platform.assert_nothing_held();
        match outcome {
            Err(DeviceError::Platform(error)) if error.code() == 12 => failures += 1,
            outcome => break assert!(outcome.is_ok() && failures > 4, "{outcome:?}, {failures}"),
        }
    }
}

#[test]
fn a_request_that_finds_no_memory_waits_for_it() {
    let mut rig = Rig::new();
    let roomy = async |_: &mut Exchange<'_>| {
        let ballast = [0u8; 100_000];
        async {}.await;
        if core::hint::black_box(&ballast)[0] == 0 { Handled::No } else { Handled::Yes }
    };
    let image = rig.load(1, 1);
    post(&image, NOTE, 1);
    rig.server.poll();
    // The task that is spare is too small for this one.
    rig.server.register(roomy).unwrap();

    post(&image, NOTE, 2);
    rig.platform.refuse_everything(12);
    assert_eq!(rig.server.drain(None, &*rig.signal), Err(StallError));
    rig.platform.recover();
    assert_eq!(rig.server.drain(None, &*rig.signal), Ok(()));
    assert_eq!(rig.take_seen(), [(0, [1].into()), (0, [2].into())]);
}

#[test]
fn dropping_the_server_drops_the_exchanges_that_are_open() {
    let (mut rig, held) = (Rig::new(), Arc::new(()));
    let lent = held.clone();
    let holder = async move |exchange: &mut Exchange<'_>| {
        let _held = lent.clone();
        exchange.recv_stream(|_, _| ()).await;
        Handled::Yes
    };
    rig.server.register(holder).unwrap();
    let (image, platform) = (rig.load(3, 1), rig.platform.clone());
    (0..3).for_each(|_| post(&image, UNKNOWN, u64::MAX));
    rig.server.poll();
    assert_eq!(Arc::strong_count(&held), 2 + 3);

    drop(rig);
    assert_eq!((Arc::strong_count(&held), image.has_buffer()), (1, false));
    platform.assert_nothing_held();
}
