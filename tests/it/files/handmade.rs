//! Files put together byte by byte from the specifications, so that any field can be wrong.

pub const F32: u32 = 0;
pub const Q8_0: u32 = 8;

pub fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn safetensors(header: impl ToString, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// The same file after `edit` has had its header.
pub fn with_header(file: &[u8], edit: impl FnOnce(&mut serde_json::Value)) -> Vec<u8> {
    let length = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
    let mut header = serde_json::from_slice(&file[8..][..length]).unwrap();
    edit(&mut header);
    safetensors(header, &file[8 + length..])
}

pub fn string(text: impl AsRef<[u8]>) -> Vec<u8> {
    [&(text.as_ref().len() as u64).to_le_bytes(), text.as_ref()].concat()
}

#[derive(Clone)]
pub struct Gguf {
    version: u32,
    alignment: usize,
    keys: Vec<Vec<u8>>,
    tensors: Vec<Vec<u8>>,
    data: Vec<u8>,
}

impl Gguf {
    pub fn new() -> Self {
        Self { version: 3, alignment: 32, keys: vec![], tensors: vec![], data: vec![] }
    }

    pub fn version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    pub fn aligned(alignment: u32) -> Self {
        let start = Self { alignment: alignment as usize, ..Self::new() };
        start.key("general.alignment", 4, &alignment.to_le_bytes())
    }

    pub fn key(mut self, key: &str, kind: u32, value: &[u8]) -> Self {
        self.keys.push([&string(key)[..], &kind.to_le_bytes(), value].concat());
        self
    }

    /// `dims` are innermost first. The last tensor gets no padding after it.
    pub fn tensor(mut self, name: &str, dims: &[u64], kind: u32, data: &[u8]) -> Self {
        let offset = self.data.len().next_multiple_of(self.alignment);
        self.data.resize(offset, 0);
        self.data.extend(data);
        self.declare(name, dims, kind, offset as u64)
    }

    pub fn declare(mut self, name: &str, dims: &[u64], kind: u32, offset: u64) -> Self {
        let mut fields = string(name);
        fields.extend((dims.len() as u32).to_le_bytes());
        fields.extend(dims.iter().flat_map(|size| size.to_le_bytes()));
        fields.extend(kind.to_le_bytes());
        fields.extend(offset.to_le_bytes());
        self.tensors.push(fields);
        self
    }

    pub fn build(&self) -> Vec<u8> {
        let counts = [&self.tensors, &self.keys].map(|list| (list.len() as u64).to_le_bytes());
        let mut file = [b"GGUF", &self.version.to_le_bytes(), counts.as_flattened()].concat();
        file.extend(self.keys.iter().chain(&self.tensors).flatten());
        file.resize(file.len().next_multiple_of(self.alignment), 0);
        [file, self.data.clone()].concat()
    }
}
