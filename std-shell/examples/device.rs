//! A handler of your own, tried out with threads in place of a GPU's waves.

use std::sync::Arc;
use std::thread;

use jitport::device::{
    DeviceError, Exchange, Handled, Handler, HostDevice, HostImage, HostOptions, Mask, Options,
    Server,
};

/// Each lane sends a text, and gets back the number of its words.
const COUNT_WORDS: u32 = 1;

struct WordCounter;

impl Handler for WordCounter {
    async fn handle(&self, exchange: &mut Exchange<'_>) -> Handled {
        if exchange.opcode() != COUNT_WORDS {
            return Handled::No;
        }
        // While this waits for the next packet of a long text, other waves are served.
        let texts = exchange.recv_bytes().await;
        let count = |lane: usize| match &texts[lane] {
            Ok(text) => String::from_utf8_lossy(text).split_whitespace().count() as u64,
            Err(_too_long) => u64::MAX,
        };
        exchange.send(|lane| [count(lane); 8]).await;
        Handled::Yes
    }
}

/// What a kernel would do, with lanes 0, 5 and 31 active.
fn run_wave(image: &HostImage, wave: usize) -> Result<(), DeviceError> {
    let texts: Vec<_> = (0..32).map(|lane| "word ".repeat(wave + lane)).collect();
    let mut counts = Vec::new();
    image.call(COUNT_WORDS, Mask::from_bits(1 | 1 << 5 | 1 << 31), |exchange| {
        exchange.send_stream(|lane| texts[lane].as_bytes())?;
        exchange.recv(|_lane, packet| counts.push(packet[0] as usize))
    })?;
    assert_eq!(counts, [wave, wave + 5, wave + 31]);
    println!("wave {wave} was told {counts:?}");
    Ok(())
}

fn main() -> Result<(), DeviceError> {
    let server = Server::new(Options::new());
    server.register(Arc::new(WordCounter))?;

    let image = &HostDevice::new(HostOptions::new().width(32)).image();
    server.attach(image.clone())?;
    thread::scope(|scope| {
        let waves: Vec<_> = (0..4).map(|wave| scope.spawn(move || run_wave(image, wave))).collect();
        waves.into_iter().try_for_each(|wave| wave.join().expect("a wave does not panic"))
    })?;
    server.stop()
}
