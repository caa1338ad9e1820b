//! Tokenizers, templates and conversations, against SentencePiece and transformers.

use std::ops::ControlFlow::{Break, Continue};

use burn_cubequant::llm::{Chat, Ending, Message, Sampler, Sampling};
use rstest::rstest;
use serde_json::from_value;

use super::*;

fn ids(value: &Value) -> Vec<u32> {
    from_value(value.clone()).unwrap()
}

fn chat(model: &Pretrained, context: usize) -> Chat {
    let greedy = Sampling { temperature: 0.0, repetition_penalty: 5.0, ..Sampling::default() };
    let generator = generator(model.load(context, &Device::flex()).unwrap());
    Chat::new(generator, model.tokenizer().unwrap(), Sampler::new(greedy, 0).unwrap())
}

#[rstest]
fn text_is_cut_as_sentence_piece_cuts_it(#[values("llama", "llama/model.gguf")] name: &str) {
    let (tokenizer, expected) = (open(name).tokenizer().unwrap(), json_file("llama/expected.json"));
    for (index, text) in
        from_value::<Vec<String>>(expected["texts"].clone()).unwrap().iter().enumerate()
    {
        let tokens = ids(&expected["ids"][index]);
        assert_eq!(tokenizer.encode(text).unwrap(), tokens, "{text}");
        assert_eq!(&tokenizer.decode(&tokens).unwrap(), text);
    }
    let (text, all) = (expected["texts"][0].as_str().unwrap(), ids(&expected["ids"][0]));
    let windows = tokenizer.windows(text, 4).unwrap();
    assert_eq!(windows.len(), (all.len() + 1) / 4);
    assert_eq!(windows[..2], [[1, all[0], all[1], all[2]], [1, all[4], all[5], all[6]]]);
    assert!(tokenizer.encode("</s>").unwrap() == [2] && tokenizer.is_end(2));
    assert!(!tokenizer.windows("a </s> b", 4).unwrap().concat().contains(&2));
}

#[test]
fn a_byte_level_tokenizer_of_a_gguf_file_splits_and_merges() {
    let mut file = Checkpoint::open(fixture("llama/model.gguf")).unwrap();
    file.set_metadata("tokenizer.ggml.model", "gpt2");
    file.set_metadata("tokenizer.ggml.tokens", vec!["<|im_end|>", "a", "Ġ", "1", "Ġa", "11", "aa"]);
    file.set_metadata("tokenizer.ggml.token_type", vec![3, 1, 1, 1, 1, 1, 1]);
    file.set_metadata("tokenizer.ggml.merges", vec!["Ġ a", "1 1", "a a"]);
    let mut with = |name: &str| {
        file.set_metadata("tokenizer.ggml.pre", name);
        Pretrained::new(file.clone()).unwrap().tokenizer()
    };
    // One takes digits singly, and the other in threes.
    assert_eq!(with("qwen2").unwrap().encode("aa aa11<|im_end|>").unwrap(), [6, 4, 1, 3, 3, 0]);
    let llama3 = with("llama-bpe").unwrap();
    assert_eq!(llama3.encode("1111").unwrap(), [5, 3, 3]);
    assert_eq!(llama3.decode(&[6, 4, 0]).unwrap(), "aa a");
    assert!(llama3.is_end(0));
    assert_says(with("chameleon"), "`chameleon`");
}

#[test]
fn a_conversation_equals_that_of_transformers() {
    let model = open("llama");
    let (mut chat, tokenizer) = (chat(&model, 128), model.tokenizer().unwrap());
    for turn in json_file("llama/expected.json")["turns"].as_array().unwrap() {
        let (question, mut streamed) = (turn["question"].as_str().unwrap(), String::new());
        let messages = [&chat.messages[..], &[Message::user(question)]].concat();
        assert_eq!(tokenizer.chat(&messages).unwrap(), ids(&turn["prompt"]));
        let on_text = |text: &str| {
            streamed += text;
            Continue(())
        };
        let reply = chat.reply(question, 6, on_text).unwrap();
        assert_eq!((reply.tokens, reply.ending), (ids(&turn["reply"]), Ending::Limit));
        assert_eq!(chat.messages.pop(), Some(Message::assistant(streamed)));
        // The cache now differs from the conversation.
        chat.messages.push(Message::assistant("it is"));
    }
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_keeps_the_system_message() {
    let mut chat = chat(&open("llama"), 48);
    chat.messages =
        vec![Message::system("a"), Message::user("x".repeat(30)), Message::assistant("b")];
    let before = chat.messages.clone();
    assert_says(chat.reply(&"x".repeat(50), 4, |_| Continue(())), "the context's 48 tokens");
    assert_eq!(chat.messages, before);
    let reply = chat.reply("the sea", 4, |_| Continue(())).unwrap();
    assert_eq!(reply.forgotten, 2);
    assert_eq!(chat.messages[..2], [Message::system("a"), Message::user("the sea")]);

    // BOS, the space and 44 bytes leave room to feed 2 tokens, and the last gives a third.
    let reply = chat.complete(&"x".repeat(44), usize::MAX, |_| Continue(())).unwrap();
    assert_eq!((reply.tokens.len(), reply.ending), (3, Ending::ContextFull));
    assert_eq!(chat.complete("the sea", 40, |_| Break(())).unwrap().ending, Ending::Stopped);
}

#[test]
fn an_end_token_ends_the_reply() {
    let turn = &json_file("llama/expected.json")["turns"][0];
    let reply = ids(&turn["reply"]);
    let settings = serde_json::json!({ "eos_token_id": [2, reply[2]] });
    let folder = edited("llama", "generation_config.json", settings);
    let mut chat = chat(&Pretrained::open(folder.path()).unwrap(), 64);
    let said = chat.reply(turn["question"].as_str().unwrap(), 6, |_| Continue(())).unwrap();
    assert_eq!((&said.tokens[..], said.ending), (&reply[..2], Ending::Finished));
}

#[test]
fn a_template_has_what_transformers_gives_it() {
    let render = |template: &str| {
        let folder = edited("llama", "chat_template.jinja", template);
        let tokenizer = Pretrained::open(folder.path())?.tokenizer()?;
        tokenizer.decode(&tokenizer.chat(&[Message::user("a b")])?)
    };
    let sliced = "{% for m in messages[::-1] %}{% generation %}{{ m.content.split(' ')[-1] | tojson }}\
        {% endgeneration %}{% break %}{% endfor %}";
    assert_eq!(render(sliced).unwrap(), "\"b\"");
    assert!(render("{{ strftime_now('%Y') }}").unwrap().parse::<u32>().unwrap() > 2024);
    assert_says(render("{{ raise_exception('no users') }}"), "no users");
    assert_eq!(render("{{ 1 if tools is iterable else 2 }}").unwrap(), "2");
    assert_says(render("{% if %}"), "chat template");
}
