//! `cubequant chat` and `cubequant perplexity`.

use std::{
    io::{Seek, Write},
    process::Command,
};

use super::*;

/// The standard output, or the standard error if it failed.
fn run(command: &str, model: &Path, options: &[&str], input: &str) -> Result<String, String> {
    let mut piped = tempfile::tempfile().unwrap();
    piped.write_all(input.as_bytes()).and_then(|()| piped.rewind()).unwrap();
    let mut program = Command::new(env!("CARGO_BIN_EXE_cubequant"));
    program.arg(command).arg(model).args(options).args(["--backend", "flex"]);
    let output = program.stdin(piped).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    if output.status.success() { Ok(out) } else { Err(error) }
}

#[test]
fn chat_answers_each_line_and_a_seed_repeats_it() {
    let chat = |model: &str, options: &[&str], input| {
        run("chat", &fixture(model), &[options, &["--max-tokens", "12"]].concat(), input)
    };
    let first = chat("llama", &["--seed", "3", "--prompt", "the sea"], "").unwrap();
    assert_eq!(chat("llama", &["--seed", "3", "--prompt", "-"], "the sea\n").unwrap(), first);
    assert_ne!(chat("llama", &["--seed", "4", "--prompt", "the sea"], "").unwrap(), first);
    let both = chat("llama", &["--seed", "3"], "the sea\r\n\nand then").unwrap();
    assert!(both.starts_with(&first) && both.len() > first.len() + 1, "{both:?}");
    assert!(!both.contains(|c: char| c.is_control() && !c.is_ascii_whitespace()), "{both:?}");

    let greedy = ["--raw", "--temperature", "0", "--repetition-penalty", "5", "-p", "the sea"];
    assert_eq!(chat("llama/model.gguf", &greedy, "").unwrap(), chat("llama", &greedy, "").unwrap());
    assert!(chat("llama", &["--top-p", "2"], "").unwrap_err().contains("top-p"));
    let base = edited("llama", "tokenizer_config.json", "{}");
    assert!(run("chat", base.path(), &[], "").unwrap_err().contains("no chat template; use --raw"));
}

#[test]
fn perplexity_finds_a_gguf_file_equal_to_its_source() {
    let folder = edited("llama", "text.txt", "the other sea is within the east ".repeat(20));
    let [text, source] =
        [folder.path().join("text.txt"), fixture("llama")].map(|path| path.display().to_string());
    let measure = |options: &[&str]| {
        run("perplexity", &fixture("llama/model.gguf"), &[&["--text", &text], options].concat(), "")
    };
    let figures = measure(&["--against", &source, "--context", "16", "--windows", "3", "--json"]);
    let figures: Value = serde_json::from_str(&figures.unwrap()).unwrap();
    let number = |key: &str| figures[key].as_f64().unwrap();
    assert_eq!([number("tokens"), number("windows"), number("top1")], [3.0 * 7.0, 3.0, 1.0]);
    assert!(number("kl").abs() < 1e-4, "{figures}");
    assert!(
        (number("perplexity") / number("reference_perplexity") - 1.0).abs() < 1e-2,
        "{figures}"
    );
    assert!(measure(&[]).unwrap().contains("windows of 128"));
    assert!(measure(&["--context", "4000"]).unwrap_err().contains("at least 4000 tokens"));
}
