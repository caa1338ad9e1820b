//! A browser's file as a Rust reader. Only a worker may read one synchronously.

use std::io::{self, Read, Seek, SeekFrom};

use js_sys::{Function, Uint8Array};
use wasm_bindgen::JsValue;
use web_sys::{Blob, FileReaderSync};

/// JavaScript holds a copy of each piece until its next garbage collection.
const PIECE: usize = 4 << 20;

pub struct BlobReader {
    blob: Blob,
    position: u64,
    bytes_read: f64,
    on_progress: Function,
}

impl BlobReader {
    /// `on_progress` is called with the count of all bytes read.
    pub fn new(blob: Blob, on_progress: Function) -> Self {
        Self { blob, position: 0, bytes_read: 0.0, on_progress }
    }

    fn read_piece(&mut self, buffer: &mut [u8]) -> Result<usize, JsValue> {
        let (start, length) = (self.position as f64, buffer.len().min(PIECE) as f64);
        let piece = self.blob.slice_with_f64_and_f64(start, start + length)?;
        let bytes = Uint8Array::new(&FileReaderSync::new()?.read_as_array_buffer(&piece)?.into());
        let count = bytes.length() as usize;
        bytes.copy_to(&mut buffer[..count]);
        self.position += count as u64;
        self.bytes_read += count as f64;
        self.on_progress.call1(&JsValue::NULL, &self.bytes_read.into()).map(|_| count)
    }
}

impl Read for BlobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let reason = |error| String::from(js_sys::Error::from(error).message());
        self.read_piece(buffer).map_err(|error| io::Error::other(reason(error)))
    }
}

impl Seek for BlobReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::End(offset) => (self.blob.size() as u64).checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
