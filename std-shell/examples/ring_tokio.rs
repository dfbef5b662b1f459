//! Tasks that await ring calls, and a handler that answers from tasks:
//! `cargo run -p jitport --example ring_tokio`.

use std::error::Error;
use std::thread;
use std::time::Duration;

use jitport::ring::{AsyncClient, Handled, Options, Request, Server};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

const SHOUT_LATER: u32 = 1;

fn main() -> Result<(), Box<dyn Error>> {
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let mut server = Server::new(Options::new())?;
    let (tasks, answers) = (runtime.handle().clone(), server.handle());
    server.register(move |request: &mut Request| {
        if request.opcode() != SHOUT_LATER {
            return Handled::No;
        }
        let (shout, answers) = (request.bytes().to_ascii_uppercase(), answers.clone());
        if let Some(deferred) = request.defer() {
            // If this task is cancelled, dropping `deferred` fails the request.
            tasks.spawn(async move {
                sleep(Duration::from_millis(50)).await;
                answers.answer(deferred, Ok(shout));
            });
        }
        Handled::Yes
    })?;
    let (client, handle) = (AsyncClient::new(server.client()?)?, server.handle());
    let serving = thread::spawn(move || server.run());

    runtime.block_on(async {
        let calls = ["one", "two", "three"].map(|word| {
            let client = client.clone();
            tokio::spawn(async move {
                timeout(Duration::from_secs(60), client.call(SHOUT_LATER, word.as_bytes())).await
            })
        });
        for call in calls {
            println!("{}", String::from_utf8(call.await???)?);
        }
        Ok::<(), Box<dyn Error>>(())
    })?;

    handle.stop();
    serving.join().expect("the server does not panic");
    Ok(())
}
