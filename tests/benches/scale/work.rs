//! Each function has `count` of something at once, uses and checks them all, and lets them go.

use std::convert::Infallible;
use std::sync::Arc;
use std::thread;

use jitport::controller::Launcher;
use jitport::device::{self, Exchange, HostDevice, HostOptions, Mask};
use jitport::ring::{self, Client, Handled, Request, Wait};
use jitport::runtime::{Key, Runtime};
use jitport::slab::{Action, ActionRunner, Segment, SlabMap};
use jitport::{Access, Os};
use rustix::param::page_size;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) fn functions(count: usize) {
    let runtime = Runtime::new(()).unwrap();
    let publish = |number| {
        let mut builder = runtime.builder("f").unwrap();
        builder.key(Key::new(number).unwrap());
        builder.publish(runtime.heap().publish(&[0; 100]).unwrap()).unwrap()
    };
    let functions: Vec<_> = (1..=count).map(publish).collect();
    for function in functions {
        let found = runtime.lookup().at(function.code().start()).map(|at| at.function().key());
        assert_eq!(found, Some(function.key()));
        function.retire();
    }
    assert_eq!((runtime.reclaim().functions, runtime.heap().stats().blocks), (0, 0));
}

pub(crate) fn slabs(count: usize) {
    struct NoActions;
    impl ActionRunner for NoActions {
        type Error = Infallible;

        fn run(&self, _: Action<'_>) -> Result<(), Infallible> {
            unreachable!("no region has any")
        }
    }
    let map = SlabMap::new(&Os, NoActions);
    let load = |_| {
        let slab = map.reserve(page_size()).unwrap();
        map.initialize(&[Segment::new(slab, Access::READ_EXECUTE, &[1; 100])], &[]).unwrap();
        slab.start()
    };
    let slabs: Vec<_> = (0..count).map(load).collect();
    slabs.into_iter().for_each(|slab| map.release(&[slab]).unwrap());
}

pub(crate) fn ring_clients(count: usize) {
    let descriptors = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors }).unwrap();
    with_echo_server(|connect| {
        let mut clients: Vec<_> = (0..count).map(|_| connect()).collect();
        for client in &mut clients {
            assert_eq!(client.call(0, b"ping", Wait::Forever).unwrap(), b"ping");
        }
    });
}

pub(crate) fn ring_requests(count: usize) {
    with_echo_server(|connect| {
        let (mut client, messages) = (connect(), (0..count).map(usize::to_ne_bytes));
        messages.clone().for_each(|bytes| _ = client.request(0, &bytes, Wait::Forever).unwrap());
        for bytes in messages {
            assert_eq!(client.receive(Wait::Forever).unwrap().outcome.unwrap(), bytes);
        }
    });
}

fn with_echo_server(work: impl FnOnce(&dyn Fn() -> Client)) {
    let mut server = ring::Server::new(ring::Options::new()).unwrap();
    let echo = |request: &mut Request| {
        request.reply(request.bytes());
        Handled::Yes
    };
    server.register(echo).unwrap();
    let handle = server.handle();
    thread::scope(|scope| {
        scope.spawn(move || server.run());
        work(&|| handle.client().unwrap());
        handle.stop();
    });
}

/// As many calls as ports.
pub(crate) fn device_ports(count: usize) {
    let increment = async |exchange: &mut Exchange<'_>| {
        exchange.recv_and_send(|_, packet| packet[0] += 1).await;
        Handled::Yes
    };
    let server = device::Server::new(device::Options::new());
    server.register(Arc::new(increment)).unwrap();
    let image = HostDevice::new(HostOptions::new().width(32).resident_waves(count as u32)).image();
    server.attach(image.clone()).unwrap();
    for number in 0..count as u64 {
        let wave = image.call(0, Mask::from_bits(1), |exchange| {
            exchange.send(|_| [number; 8])?;
            exchange.recv(|_, packet| assert_eq!(packet[0], number + 1))
        });
        wave.unwrap();
    }
    server.stop().unwrap();
}

pub(crate) fn executor_calls(count: usize) {
    let executor = Launcher::this_program().spawn().unwrap();
    let abs = executor.process().unwrap().lookup("abs").unwrap().unwrap();
    let run_int = executor.symbol("__llvm_orc_bootstrap_run_as_int_function_wrapper").unwrap();
    let start = |number: i32| executor.start::<i32>(run_int, (abs, -number)).unwrap();
    let calls: Vec<_> = (0..count as i32).map(start).collect();
    assert!(calls.into_iter().map(|call| call.wait().unwrap()).eq(0..count as i32));
}
