//! The opcodes with which LLVM's own tests exercise a server.

use super::call::LibcCall;

pub(super) async fn increment(call: LibcCall<'_, '_>) {
    call.exchange.recv_and_send(|_, [word, ..]| *word = word.wrapping_add(1)).await;
}

/// Covers every order of two operations in a row. The lanes share one counter.
pub(super) async fn interface(call: LibcCall<'_, '_>) {
    enum Step {
        Recv,
        Send,
    }
    use Step::{Recv, Send};

    let (exchange, mut last) = (call.exchange, Send);
    exchange.recv(|_, [flag, ..]| last = if flag == 0 { Send } else { Recv }).await;
    let mut count = 0u64;
    for step in [Recv, Send, Recv, Send, Recv, Recv, Send, Send, last] {
        match step {
            Recv => exchange.recv(|_, [word, ..]| count = word).await,
            Send => {
                let next = |_| {
                    count = count.wrapping_add(1);
                    [count, 0, 0, 0, 0, 0, 0, 0]
                };
                exchange.send(next).await;
            }
        }
    }
}

pub(super) async fn echo(mut call: LibcCall<'_, '_>) {
    let sent = call.bytes().await;
    let echoes: Vec<_> =
        sent.into_iter().map(|sent| call.ok_or_log(sent).unwrap_or_default()).collect();
    call.exchange.send_stream(|lane| &echoes[lane]).await;
}
