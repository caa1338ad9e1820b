//! Bytes on the disk: mapping, limits, text, shards, and replacing a file atomically.

mod bytes;
mod json;
mod limits;
mod output;
mod region;
mod shards;
mod text;
mod unfinished;

pub use self::{
    bytes::Bytes,
    json::parse_json,
    limits::{MAX_ENTRIES, MAX_HEADER, MAX_RANK, check_limit, checked_elements},
    output::Output,
    region::{Region, check_disjoint},
    shards::{
        Shards, check_one_model, file_names, is_index, read_index, shard_stem, shards_in_index,
    },
    text::{read_json, read_text},
    unfinished::{Finished, Folders, abandon_saves, commit_files},
};
