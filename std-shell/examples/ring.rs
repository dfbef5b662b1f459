//! A server, and a child process that calls it: `cargo run -p jitport --example ring`.

use std::error::Error;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{env, io, thread};

use jitport::ring::{Client, Handled, Options, Request, Server, Wait};

const SHOUT: u32 = 1;
const LOG: u32 = 2;

fn main() -> Result<(), Box<dyn Error>> {
    if env::args().nth(1).as_deref() == Some("child") { child() } else { parent() }
}

fn parent() -> Result<(), Box<dyn Error>> {
    let mut server = Server::new(Options::new())?;
    server.register(|request: &mut Request| {
        match request.opcode() {
            SHOUT => request.reply(&request.bytes().to_ascii_uppercase()),
            LOG => println!("the child says: {}", request.bytes().escape_ascii()),
            _ => return Handled::No,
        }
        Handled::Yes
    })?;

    let (ours, theirs) = UnixStream::pair()?;
    server.attach(ours)?;
    let mut child =
        Command::new(env::current_exe()?).arg("child").stdin(OwnedFd::from(theirs)).spawn()?;

    let handle = server.handle();
    let serving = thread::spawn(move || server.run());
    let status = child.wait()?;
    // Whatever the child posted is handled before `run` returns.
    handle.stop();
    serving.join().expect("the handler does not panic");
    if status.success() { Ok(()) } else { Err(format!("the child failed: {status}").into()) }
}

fn child() -> Result<(), Box<dyn Error>> {
    let mut client = Client::over(io::stdin().as_fd().try_clone_to_owned()?.into())?;
    println!("{}", client.call(SHOUT, b"one at a time", Wait::Forever)?.escape_ascii());

    for word in ["or", "many", "in", "flight"] {
        client.request(SHOUT, word.as_bytes(), Wait::Forever)?;
    }
    for _ in 0..4 {
        let reply = client.receive(Wait::Forever)?;
        println!("{:?}: {}", reply.ticket, reply.outcome?.escape_ascii());
    }

    println!("{}", client.call(99, b"", Wait::Forever).expect_err("no handler knows it"));
    Ok(client.post(LOG, b"goodbye", Wait::Forever)?)
}
