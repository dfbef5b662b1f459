//! The opcodes with which LLVM's own tests exercise a server.

use super::wave::Wave;

pub(super) async fn increment(wave: Wave<'_, '_>) {
    wave.exchange.recv_and_send(|_, [word, ..]| *word = word.wrapping_add(1)).await;
}

/// Follows each kind of step with each. One count is shared by the lanes.
pub(super) async fn interface(wave: Wave<'_, '_>) {
    enum Step {
        Recv,
        Send,
    }
    use Step::{Recv, Send};

    let (exchange, mut last) = (wave.exchange, Send);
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

pub(super) async fn echo(mut wave: Wave<'_, '_>) {
    let sent = wave.bytes().await;
    let echoes: Vec<_> = sent.into_iter().map(|sent| wave.note(sent).unwrap_or_default()).collect();
    wave.exchange.send_stream(|lane| &echoes[lane]).await;
}
