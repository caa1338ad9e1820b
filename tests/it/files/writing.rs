//! What the command writes over, what it leaves when it is stopped, and the memory that it needs.

use std::fs;

use burn_cubequant::Checkpoint;

use super::{
    Scratch,
    command::{assert_fails, printed, run},
    floats,
    handmade::{F32, Gguf, bytes, string},
    outputs::{CONFIG, WEIGHT, sharded, weights, with_model},
};

#[track_caller]
fn assert_each_is_refused(scratch: &Scratch, runs: &[&str]) {
    let before = scratch.files(".");
    for arguments in runs {
        assert_fails(run(scratch, arguments), &["a file of the input"]);
        assert!(scratch.files(".") == before, "{arguments}");
    }
}

#[test]
fn no_output_is_a_file_of_an_input() {
    let scratch = &with_model();
    for (name, bytes) in sharded(1.) {
        scratch.write(&format!("s/{name}"), bytes);
    }
    scratch.write("model.safetensors", weights(WEIGHT, 1.));
    scratch.write("config.json", CONFIG);
    scratch.write("r/config.json", r#"{"default": "int8"}"#);
    fs::hard_link(scratch.path("m/model.safetensors"), scratch.path("hard.safetensors")).unwrap();
    for number in [1u16, 2] {
        let part = Gguf::new().key("split.count", 2, &[2, 0]);
        let part = part.key("split.no", 2, &(number - 1).to_le_bytes());
        let part = part.tensor(&format!("w{number}"), &[32], F32, &bytes(&[1.; 32]));
        scratch.write(&format!("g/g-0000{number}-of-00002.gguf"), part.build());
    }
    assert_each_is_refused(
        scratch,
        &[
            "quantize model.safetensors --scheme int8 -o model.safetensors",
            "quantize model.safetensors --scheme int8 -o m/../model.safetensors --force",
            "quantize m --scheme int8 -o m",
            "quantize m --scheme int8 -o ./m/ --force",
            "quantize . --scheme int8 -o . --force",
            "quantize m --recipe r/config.json -o r --force",
            "dequantize m -o hard.safetensors",
            "dequantize m/model.safetensors -o m --force",
            "dequantize s -o s/model-00002-of-00002.safetensors",
            "dequantize s/model.safetensors.index.json -o s --force",
            "dequantize g/g-00001-of-00002.gguf -o g/g-00002-of-00002.gguf",
            "compare m s --html m/model.safetensors",
            "compare m s --html s/config.json",
            "compare model.safetensors s --html model.safetensors",
        ],
    );
}

#[cfg(unix)]
#[test]
fn no_output_is_an_input_by_way_of_a_link() {
    let scratch = &with_model();
    for (link, target) in [("soft.safetensors", "m/model.safetensors"), ("alias", "m")] {
        std::os::unix::fs::symlink(target, scratch.path(link)).unwrap();
    }
    assert_each_is_refused(
        scratch,
        &[
            "dequantize soft.safetensors -o m/model.safetensors",
            "dequantize soft.safetensors -o m --force",
            "dequantize m -o soft.safetensors",
            "dequantize m -o alias --force",
        ],
    );
}

#[test]
fn a_folders_files_are_replaced_only_by_force() {
    let scratch = &with_model();
    let config = scratch.write("project/config.json", "mine");
    let arguments = "dequantize m/model.safetensors -o project/";
    assert_fails(run(scratch, arguments), &["config.json", "--force"]);
    assert_eq!(fs::read(config).unwrap(), b"mine");

    printed(scratch, "dequantize m -o project/ --force");
    assert_eq!(floats(&Checkpoint::open(scratch.path("project")).unwrap(), WEIGHT), [1.; 128]);
}

#[test]
fn a_value_past_the_stored_type_is_refused_in_every_format() {
    let scratch = &with_model();
    scratch.write("m/model.safetensors", weights(WEIGHT, 1e5));
    let file = Gguf::new().key("general.architecture", 8, &string("llama"));
    let file = file.tensor("blk.0.ffn_up.weight", &[32, 4], F32, &bytes(&[1e7; 128]));
    scratch.write("m.gguf", file.build());
    for (arguments, parts) in [
        ("m --scheme f16 -o q.safetensors", [WEIGHT, "1e5"]),
        ("m --scheme f16 -o q/", [WEIGHT, "1e5"]),
        ("m --scheme uint4-g32-offset-f16 -o q.safetensors", [WEIGHT, "1e5"]),
        ("m.gguf --scheme f16 -o q.gguf", ["ffn_up", "1e7"]),
        ("m.gguf --scheme q8_0 -o q.gguf", ["ffn_up", "1e7"]),
        ("m.gguf --scheme int4-g32-f16 -o q.safetensors", ["ffn_up", "1e7"]),
    ] {
        assert_fails(run(scratch, &format!("quantize {arguments}")), &parts);
    }
    assert_eq!(scratch.names(), ["m", "m.gguf"]);
}

#[cfg(target_os = "linux")]
mod on_linux {
    use std::{
        os::unix::process::CommandExt,
        process::{Child, Stdio},
        thread,
        time::Duration,
    };

    use serde_json::json;

    use super::*;
    use crate::files::{
        command::{after, assert_succeeds},
        handmade::safetensors,
    };

    /// Its model has this many rows of 4,096 zeros, which take no room on the disk.
    fn with_rows(rows: u64) -> Scratch {
        let (scratch, size) = (with_model(), rows * 4096 * 2);
        let tensor = json!({ "dtype": "BF16", "shape": [rows, 4096], "data_offsets": [0, size] });
        let header = safetensors(json!({ WEIGHT: tensor }), &[]);
        let path = scratch.write("m/model.safetensors", &header);
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_len(header.len() as u64 + size).unwrap();
        scratch
    }

    /// Returns once the command has begun a file in `folder`.
    fn writing(scratch: &Scratch, line: &str, output: &str, folder: &str) -> Child {
        let arguments = format!("dequantize m --threads 1 --dtype f16 -o {output}");
        let mut command = after(scratch, line, &arguments);
        let reset = || {
            // SAFETY: it installs no handler. Tests that run in the background ignore Ctrl-C.
            unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
            Ok(())
        };
        // SAFETY: `signal` may be called after a fork.
        let mut child = unsafe { command.pre_exec(reset) }.stdout(Stdio::null()).spawn().unwrap();
        let is_partial = |entry: fs::DirEntry| entry.path().extension() == Some("partial".as_ref());
        while !fs::read_dir(scratch.path(folder))
            .is_ok_and(|entries| entries.flatten().any(is_partial))
        {
            assert!(child.try_wait().unwrap().is_none(), "it ended before it was stopped");
            thread::sleep(Duration::from_millis(1));
        }
        child
    }

    fn stop(mut child: Child, signal: i32) {
        // SAFETY: the child was not waited for, so the id is still its own.
        unsafe { libc::kill(child.id().cast_signed(), signal) };
        assert_eq!(child.wait().unwrap().code(), Some(130));
    }

    #[test]
    fn a_signal_leaves_the_old_output_and_no_partial_one() {
        let scratch = &with_rows(1 << 20);
        let old = scratch.write("old.safetensors", "old");
        for signal in [libc::SIGINT, libc::SIGTERM] {
            for (output, folder) in [("old.safetensors", ""), ("new/", "new")] {
                stop(writing(scratch, ":", output, folder), signal);
                assert_eq!(scratch.names(), ["m", "old.safetensors"]);
                assert_eq!(fs::read(&old).unwrap(), b"old");
            }
        }
    }

    #[test]
    fn a_hangup_that_was_ignored_stays_so() {
        let scratch = &with_rows(1 << 20);
        let child = writing(scratch, "trap '' HUP", "new.safetensors", "");
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        stop(child, libc::SIGTERM);
        let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t")).unwrap();
        assert_ne!(u64::from_str_radix(ignored, 16).unwrap() & (1 << (libc::SIGHUP - 1)), 0);
    }

    /// The tensor's floats take 128 MiB, and the command may have 96.
    #[test]
    fn one_scale_for_a_tensor_needs_no_room_for_its_floats() {
        let scratch = &with_rows(1 << 13);
        let limited = |scheme: &str| {
            let arguments = format!("quantize m --threads 2 --scheme {scheme} -o q.safetensors");
            after(scratch, "ulimit -d 98304", &arguments).output().unwrap()
        };
        for scheme in ["int8", "nvfp4"] {
            assert_succeeds(limited(scheme));
            let file = Checkpoint::open(scratch.path("q.safetensors")).unwrap();
            assert_eq!(file.info(WEIGHT).unwrap().encoding, scheme);
        }
        assert_fails(limited("int8-seed=1"), &[WEIGHT, "no memory"]);
    }
}
