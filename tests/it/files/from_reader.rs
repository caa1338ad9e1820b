//! A checkpoint that is read piece by piece, as in a browser.

use std::{
    fs,
    io::{self, Cursor, Read, Seek, SeekFrom},
    sync::{Arc, Mutex},
};

use burn_cubequant::{Checkpoint, Error, Stored};
use rstest::rstest;

use super::{Scratch, assert_says, checkpoint, floats, handmade::Gguf, owners, quantized};

#[derive(Default)]
struct Log {
    bytes_read: usize,
    is_broken: bool,
}

/// Gives fewer bytes than it is asked for, as a reader may.
struct Watched(Cursor<Vec<u8>>, Arc<Mutex<Log>>);

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut log, most) = (self.1.lock().unwrap(), buffer.len().min(1000));
        if log.is_broken {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        self.0.read(&mut buffer[..most]).inspect(|count| log.bytes_read += count)
    }
}

impl Seek for Watched {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.seek(to)
    }
}

#[rstest]
fn each_tensor_is_read_when_it_is_needed(#[values("m.gguf", "m.safetensors")] name: &str) {
    // Each block of 32 reaches 127, so `q8_0` holds it exactly, in 34 bytes.
    let values = Vec::from_iter((0..1 << 20).map(|at| (96 + at % 32) as f32));
    let tensors = ["a", "b", "c"].map(|name| (name, &[1024, 1024][..], &values[..]));
    let (scratch, mut saved) = (Scratch::new(), quantized(checkpoint(&tensors), "q8_0"));
    // Longer than the first piece in which a header is looked for.
    saved.set_metadata("note", "x".repeat(100_000));
    saved.save(scratch.path(name)).unwrap();

    let (bytes, log) = (fs::read(scratch.path(name)).unwrap(), Arc::default());
    let file = Checkpoint::from_reader(Watched(Cursor::new(bytes), Arc::clone(&log))).unwrap();
    assert_eq!(file.metadata("note").unwrap().as_str().unwrap().len(), 100_000);
    let header = log.lock().unwrap().bytes_read;
    assert!(header < 400_000, "{header}");
    assert_eq!(floats(&file, "b"), values);
    assert_eq!(log.lock().unwrap().bytes_read - header, (1 << 20) / 32 * 34);

    log.lock().unwrap().is_broken = true;
    let Err(Error::Tensor { name, cause, .. }) = file.read("c") else { panic!("it was read") };
    assert!(
        name == "c" && matches!(*cause, Error::Io { kind: io::ErrorKind::ConnectionReset, .. })
    );
    log.lock().unwrap().is_broken = false;
    assert!(matches!(file.read("c"), Ok(Stored::Packed(_))));
}

#[test]
fn a_file_that_needs_others_beside_it_is_refused() {
    let refusal = |bytes| Checkpoint::from_reader(Cursor::new(bytes)).unwrap_err();
    let part = Gguf::new().key("split.count", 2, &3u16.to_le_bytes()).build();
    assert_says(refusal(part), &["a whole model", "one of 3 parts"]);
    let gptq = fs::read(format!("{}gptq-v1-int4/model.safetensors", owners::FOLDER)).unwrap();
    assert_says(refusal(gptq), &["config.json"]);
}
