//! Reading an ONNX file, with the weights that it keeps in other files.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::{Component, Path, PathBuf},
};

use onnx_ir::{GraphProto, Message, ModelProto, TensorProto};

use crate::{Error, Result};

/// Also returns the files that it read.
pub fn read(path: &Path) -> Result<(ModelProto, Vec<PathBuf>)> {
    let bytes = fs::read(path).map_err(Error::io(path))?;
    let invalid = |actual| Error::malformed(&path.display().to_string(), "an ONNX model", actual);
    let mut model = ModelProto::parse_from_tokio_bytes(&bytes.into())
        .map_err(|error| invalid(format!("other data ({error})")))?;
    let graph = model.graph.as_mut().ok_or_else(|| invalid("no graph".into()))?;
    let mut files = vec![path.into()];
    read_external(graph, path.parent().unwrap_or(path), &mut files)?;
    Ok((model, files))
}

fn read_external(graph: &mut GraphProto, folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    graph.initializer.iter_mut().try_for_each(|tensor| read_tensor(tensor, folder, files))?;
    for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
        attribute
            .t
            .as_mut()
            .into_iter()
            .try_for_each(|tensor| read_tensor(tensor, folder, files))?;
        attribute
            .g
            .as_mut()
            .into_iter()
            .try_for_each(|graph| read_external(graph, folder, files))?;
    }
    Ok(())
}

fn read_tensor(tensor: &mut TensorProto, folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    if std::mem::take(&mut tensor.data_location).value() == 0 {
        return Ok(());
    }
    let entries = std::mem::take(&mut tensor.external_data);
    let entry = |key| entries.iter().find(|entry| entry.key == key).map(|entry| &entry.value[..]);
    let number = |key, default| {
        let invalid = |text| Error::malformed(&tensor.name, format!("a number as its {key}"), text);
        entry(key).map_or(Ok(default), |text| text.parse().map_err(|_| invalid(text)))
    };
    let location = Path::new(entry("location").unwrap_or_default());
    if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        let expected = "its data to be in the model's folder";
        return Err(Error::malformed(&tensor.name, expected, location.display()));
    }
    let (offset, length) = (number("offset", 0)?, number("length", u64::MAX)?);
    let (path, mut bytes) = (folder.join(location), Vec::new());
    let read = |mut file: File| {
        file.seek(SeekFrom::Start(offset))?;
        file.take(length).read_to_end(&mut bytes)
    };
    File::open(&path).and_then(read).map_err(Error::io(&path))?;
    tensor.raw_data = bytes.into();
    if !files.contains(&path) {
        files.push(path);
    }
    Ok(())
}
