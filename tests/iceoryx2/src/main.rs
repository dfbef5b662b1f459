//! Either side of iceoryx2's request and response, for the `ring` benchmark.
//!
//! `server ROOT` answers one round of calls. `client ROOT` makes them, and prints the percentiles
//! of their times. With a length after that, each request is a loan of so many bytes, and the client
//! prints the mean time. Both poll without sleeping, which is iceoryx2 at its fastest.

#[path = "../../benches/ring/in_place.rs"]
mod in_place;
#[path = "../../benches/ring/latency.rs"]
mod latency;

use std::error::Error;
use std::{env, hint};

use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::request_response;

use latency::{Latencies, TIMED};

type Increment = request_response::PortFactory<ipc::Service, u64, (), u64, ()>;
type Sum = request_response::PortFactory<ipc::Service, [u8], (), u64, ()>;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, role, root, len @ ..] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: jitport-iceoryx2-peer server|client ROOT [LENGTH]".into());
    };
    set_log_level(LogLevel::Error);
    let mut config = Config::default();
    config.global.set_root_path(&Path::new(root.as_bytes())?);
    let node = NodeBuilder::new().config(&config).create::<ipc::Service>()?;
    // Shared memory is named after the service, whatever the root.
    let name = root.as_str().try_into()?;
    if let [len] = len {
        let builder = node.service_builder(&name).request_response::<[u8], u64>();
        let service =
            builder.request_payload_alignment(Alignment::new(64).unwrap()).open_or_create()?;
        return if role == "server" { sum(&service) } else { lend(&service, len.parse()?) };
    }
    let service = node.service_builder(&name).request_response::<u64, u64>().open_or_create()?;
    if role == "server" { serve(&service) } else { call(&service) }
}

fn serve(service: &Increment) -> Result<(), Box<dyn Error>> {
    let server = service.server_builder().create()?;
    for _ in 0..TIMED {
        let request = poll(|| server.receive().unwrap());
        request.send_copy(*request + 1)?;
    }
    // The last response lives in this side's memory.
    poll(|| (service.dynamic_config().number_of_clients() == 0).then_some(()));
    Ok(())
}

fn call(service: &Increment) -> Result<(), Box<dyn Error>> {
    poll(|| (service.dynamic_config().number_of_servers() == 1).then_some(()));
    let client = service.client_builder().create()?;
    let latencies = Latencies::of(|number| {
        let pending = client.send_copy(number).unwrap();
        *poll(|| pending.receive().unwrap())
    });
    latencies.percentiles.iter().for_each(|seconds| println!("{seconds}"));
    Ok(())
}

fn sum(service: &Sum) -> Result<(), Box<dyn Error>> {
    let server = service.server_builder().create()?;
    for _ in 0..in_place::TIMED {
        let request = poll(|| server.receive().unwrap());
        request.send_copy(in_place::sum(request.payload()))?;
    }
    poll(|| (service.dynamic_config().number_of_clients() == 0).then_some(()));
    Ok(())
}

fn lend(service: &Sum, len: usize) -> Result<(), Box<dyn Error>> {
    poll(|| (service.dynamic_config().number_of_servers() == 1).then_some(()));
    let client = service.client_builder().initial_max_slice_len(len).create()?;
    let seconds = in_place::time(len, |number| {
        // SAFETY: shared memory starts as zeros, so every byte of it has a value.
        let mut request = unsafe { client.loan_slice_uninit(len).unwrap().assume_init() };
        in_place::fill(request.payload_mut(), number);
        let pending = request.send().unwrap();
        *poll(|| pending.receive().unwrap())
    });
    println!("{seconds}");
    Ok(())
}

fn poll<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        hint::spin_loop();
    }
}
