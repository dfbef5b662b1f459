//! A thousand tokio tasks on one thread, each of which awaits one call after another.

use std::os::unix::net::{SocketAddr, UnixListener, UnixStream as BlockingStream};
use std::time::Instant;

use jitport::ring::{AsyncClient, Client};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};

use crate::peer::{self, Cores};
use crate::ring;

pub(crate) const ROLE: &str = "tokio-socket";

const TASKS: usize = 1000;
const CALLS_EACH: u64 = 100;

pub(crate) fn over_a_ring(cores: Cores) -> f64 {
    let (_server, address) = cores.start_listener(ring::ROLE);
    let client = AsyncClient::new(Client::connect(&address).unwrap()).unwrap();
    let task = |client: AsyncClient| async move {
        for number in 0..CALLS_EACH {
            let reply = client.call(ring::INCREMENT, &number.to_ne_bytes()).await.unwrap();
            assert_eq!(reply, (number + 1).to_ne_bytes());
        }
    };
    seconds_per_call(&runtime(), (0..TASKS).map(|_| task(client.clone())).collect())
}

/// Each task has a socket of its own.
pub(crate) fn over_sockets(cores: Cores) -> f64 {
    let ((_server, address), runtime) = (cores.start_listener(ROLE), runtime());
    let task = |mut socket: UnixStream| async move {
        for number in 0..CALLS_EACH {
            socket.write_u64_le(number).await.unwrap();
            assert_eq!(socket.read_u64_le().await.unwrap(), number + 1);
        }
    };
    seconds_per_call(&runtime, (0..TASKS).map(|_| task(connect(&runtime, &address))).collect())
}

/// The tasks share one socket, and all requests that wait go in one write.
pub(crate) fn over_one_batching_socket(cores: Cores) -> f64 {
    let ((_server, address), runtime) = (cores.start_listener(ROLE), runtime());
    let mut socket = BufReader::new(connect(&runtime, &address));
    let (calls, mut queue) = mpsc::unbounded_channel::<(u64, oneshot::Sender<u64>)>();
    runtime.spawn(async move {
        let mut batch = Vec::new();
        while queue.recv_many(&mut batch, TASKS).await > 0 {
            let bytes: Vec<_> = batch.iter().flat_map(|(number, _)| number.to_le_bytes()).collect();
            socket.write_all(&bytes).await.unwrap();
            for (_, reply) in batch.drain(..) {
                reply.send(socket.read_u64_le().await.unwrap()).unwrap();
            }
        }
    });
    let task = |calls: mpsc::UnboundedSender<_>| async move {
        for number in 0..CALLS_EACH {
            let (reply, replied) = oneshot::channel();
            calls.send((number, reply)).unwrap();
            assert_eq!(replied.await, Ok(number + 1));
        }
    };
    seconds_per_call(&runtime, (0..TASKS).map(|_| task(calls.clone())).collect())
}

/// Answers each number on each connection with the next.
pub(crate) fn serve() {
    let listener = UnixListener::from(peer::input());
    listener.set_nonblocking(true).unwrap();
    runtime().block_on(async {
        let listener = tokio::net::UnixListener::from_std(listener).unwrap();
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut buffer = vec![0; 8 * TASKS];
                while let Ok(len @ 1..) = socket.read(&mut buffer).await {
                    let whole = len.next_multiple_of(8);
                    socket.read_exact(&mut buffer[len..whole]).await.unwrap();
                    for number in buffer[..whole].as_chunks_mut().0 {
                        *number = (u64::from_le_bytes(*number) + 1).to_le_bytes();
                    }
                    socket.write_all(&buffer[..whole]).await.unwrap();
                }
            });
        }
    });
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_io().build().unwrap()
}

fn connect(runtime: &Runtime, address: &SocketAddr) -> UnixStream {
    let (socket, _context) = (BlockingStream::connect_addr(address).unwrap(), runtime.enter());
    socket.set_nonblocking(true).unwrap();
    UnixStream::from_std(socket).unwrap()
}

fn seconds_per_call(
    runtime: &Runtime,
    tasks: Vec<impl Future<Output = ()> + Send + 'static>,
) -> f64 {
    let start = Instant::now();
    let tasks: Vec<_> = tasks.into_iter().map(|task| runtime.spawn(task)).collect();
    runtime.block_on(async {
        for task in tasks {
            task.await.unwrap();
        }
    });
    start.elapsed().as_secs_f64() / (TASKS as f64 * CALLS_EACH as f64)
}
