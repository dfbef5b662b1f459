//! The device's half of LLVM's C library, written from its description. It shares no constant with
//! the handlers.

use jitport::device::{Blocking, HostImage, Mask, Packet, StallError};
use jitport_core::internal::mailbox::printf::Packing;

use crate::formats::Call;

pub(crate) const NOOP: u32 = 0;
pub(crate) const EXIT: u32 = 1;
pub(crate) const PUTS: u32 = 5;
pub(crate) const FGETS: u32 = 7;
pub(crate) const FCLOSE: u32 = 9;
pub(crate) const MALLOC: u32 = 10;
pub(crate) const FREE: u32 = 11;
pub(crate) const HOST_CALL: u32 = 12;
pub(crate) const ABORT: u32 = 13;
pub(crate) const FEOF: u32 = 14;
pub(crate) const FERROR: u32 = 15;
pub(crate) const CLEARERR: u32 = 16;
pub(crate) const FSEEK: u32 = 17;
pub(crate) const FTELL: u32 = 18;
pub(crate) const FFLUSH: u32 = 19;
pub(crate) const UNGETC: u32 = 20;
pub(crate) const REMOVE: u32 = 27;
pub(crate) const RENAME: u32 = 28;
pub(crate) const SYSTEM: u32 = 29;

/// The standard streams are tagged addresses on the device.
pub(crate) const STDIN: u64 = 0x7f00_1000 | 1;
pub(crate) const STDOUT: u64 = 0x7f00_1008 | 2;
pub(crate) const STDERR: u64 = 0x7f00_1010 | 3;

/// In the words that a sender does not write.
const STALE: u64 = 0xdead_beef_dead_beef;

pub(crate) fn packet(words: &[u64]) -> Packet {
    std::array::from_fn(|index| words.get(index).copied().unwrap_or(STALE))
}

/// The first word of each active lane's reply.
pub(crate) fn results(wave: &mut Blocking) -> Result<Vec<i64>, StallError> {
    let mut results = Vec::new();
    wave.recv(|_, [result, ..]| results.push(result as i64))?;
    Ok(results)
}

fn c_string(text: impl AsRef<[u8]>) -> Vec<u8> {
    [text.as_ref(), b"\0"].concat()
}

/// Code that runs with some lanes of an image's waves. Results come in the order of the lanes.
#[derive(Clone)]
pub(crate) struct Kernel {
    pub(crate) image: HostImage,
    lanes: Mask,
}

impl Kernel {
    /// With the first lane alone.
    pub(crate) fn new(image: HostImage) -> Self {
        Self { image, lanes: Mask::first(1) }
    }

    pub(crate) fn lanes(&self, bits: u64) -> Self {
        Self { image: self.image.clone(), lanes: Mask::from_bits(bits) }
    }

    pub(crate) fn call<T>(
        &self,
        number: u32,
        wave: impl FnOnce(&mut Blocking) -> Result<T, StallError>,
    ) -> T {
        self.image.call(0x6300_0000 + number, self.lanes, wave).unwrap()
    }

    /// One packet each way.
    pub(crate) fn ask(&self, number: u32, words: &[u64]) -> i64 {
        self.call(number, |wave| wave.send(|_| packet(words)).and_then(|()| results(wave)))[0]
    }

    /// Sends each of `texts` as a C string, for one result.
    pub(crate) fn name(&self, number: u32, texts: &[&str]) -> i64 {
        self.call(number, |wave| {
            texts.iter().map(c_string).try_for_each(|text| wave.send_stream(|_| &text))?;
            results(wave)
        })[0]
    }

    pub(crate) fn fopen(&self, path: &str, mode: &str) -> u64 {
        let (path, mut word) = (c_string(path), [0; 8]);
        word[..mode.len()].copy_from_slice(mode.as_bytes());
        word[mode.len() + 1..].fill(b'+');
        self.call(8, |wave| {
            wave.send_stream(|_| &path)?;
            wave.send(|_| packet(&[u64::from_le_bytes(word)]))?;
            results(wave)
        })[0] as u64
    }

    pub(crate) fn fwrite(&self, stream: u64, data: impl AsRef<[u8]>) -> i64 {
        self.write_each(|_| stream, |_| data.as_ref())[0]
    }

    pub(crate) fn write_each<'a>(
        &self,
        stream: impl Fn(usize) -> u64,
        data: impl Fn(usize) -> &'a [u8],
    ) -> Vec<i64> {
        self.write_to(2, stream, |wave| wave.send_stream(data).and_then(|()| results(wave)))
    }

    /// `first` is for standard output, the next for standard error, and the third for a handle.
    fn write_to<T>(
        &self,
        first: u32,
        stream: impl Fn(usize) -> u64,
        rest: impl FnOnce(&mut Blocking) -> Result<T, StallError>,
    ) -> T {
        match self.lanes.into_iter().next().map_or(STDOUT, &stream) {
            STDOUT => self.call(first, rest),
            STDERR => self.call(first + 1, rest),
            _ => self.call(first + 2, |wave| {
                wave.send(|lane| packet(&[stream(lane)]))?;
                rest(wave)
            }),
        }
    }

    pub(crate) fn fread(&self, stream: u64, len: u64) -> Vec<u8> {
        self.call(6, |wave| {
            wave.send(|_| packet(&[len, stream]))?;
            let data = wave.recv_bytes()?.remove(0).unwrap();
            assert!(data.len() as u64 <= len, "the device's buffer was overrun");
            assert_eq!(results(wave)?, [data.len() as i64]);
            Ok(data)
        })
    }

    pub(crate) fn fgets(&self, stream: u64, capacity: i32) -> Option<Vec<u8>> {
        self.fgets_each(stream, capacity).remove(0)
    }

    /// The lines are without their NULs.
    pub(crate) fn fgets_each(&self, stream: u64, capacity: i32) -> Vec<Option<Vec<u8>>> {
        let mut lines = self.call(FGETS, |wave| {
            wave.send(|_| packet(&[capacity as u64, stream]))?;
            wave.recv_bytes()
        });
        let line = |lane| {
            let mut line: Vec<u8> = std::mem::replace(&mut lines[lane], Ok(Vec::new())).unwrap();
            assert!(line.len() <= capacity.max(0) as usize, "the device's buffer was overrun");
            assert_eq!(line.pop()?, 0);
            Some(line)
        };
        self.lanes.into_iter().map(line).collect()
    }

    pub(crate) fn fprintf(&self, stream: u64, call: &Call) -> i64 {
        self.printf_each(stream, Packing::Aligned, |_| call)[0]
    }

    /// Like LLVM 24's, this sends the block that the caller made, whatever the host asks for.
    pub(crate) fn printf_each<'a>(
        &self,
        stream: u64,
        packing: Packing,
        call: impl Fn(usize) -> &'a Call,
    ) -> Vec<i64> {
        let (mut formats, mut blocks) = (vec![Vec::new(); 64], vec![Vec::new(); 64]);
        for lane in self.lanes {
            (formats[lane], blocks[lane]) =
                (c_string(&call(lane).format), call(lane).block(packing));
        }
        let exchange = |wave: &mut Blocking| {
            wave.send_stream(|lane| &formats[lane])?;
            wave.recv(|lane, [len, ..]| blocks[lane].truncate(len as usize))?;
            wave.send_stream(|lane| &blocks[lane])?;
            loop {
                let (mut results, mut wanted) = (Vec::new(), [0; 64]);
                wave.recv(|lane, [result, address, ..]| {
                    results.push(i64::from(result as i32));
                    wanted[lane] = address;
                })?;
                if wanted == [0; 64] {
                    return Ok(results);
                }
                wave.send_stream(|lane| match wanted[lane] {
                    0 => b"",
                    address => call(lane).string_at(address),
                })?;
            }
        };
        self.write_to(if packing == Packing::Packed { 24 } else { 21 }, |_| stream, exchange)
    }

    /// `exit` or `abort`. Each lane's status is one more than that of the lane before.
    pub(crate) fn end(&self, number: u32, status: i32) {
        self.call(number, |wave| {
            wave.send(|_| packet(&[]))?;
            wave.recv(|_, _| {})?;
            wave.send(|lane| packet(&[STALE << 32 | u64::from((status + lane as i32) as u32)]))
        });
    }
}
