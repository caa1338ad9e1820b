//! Lanes: calls of the calibration closure that pause inside each `qforward`.
//!
//! Each is a coroutine, so a few threads carry any number of them.
#![cfg_attr(
    target_family = "wasm",
    expect(dead_code, unused_imports, reason = "no lane runs there")
)]

use std::{
    any::Any,
    collections::HashMap,
    io,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::mpsc::{Receiver, Sender, channel},
    thread::{self, Scope},
};

use burn::{module::ParamId, tensor::Tensor};
#[cfg(not(target_family = "wasm"))]
use corosensei::{Coroutine, CoroutineResult, Yielder, stack::DefaultStack};

use super::threads::{STACK_BYTES, cores, receive, spawn};
use crate::{
    Result,
    burn_shims::input_capture::{self, Call},
};

/// The lanes that run at a time, and whose rows are then multiplied as one matrix.
pub(super) const ABREAST: usize = 4;

/// The product, or `None` to leave it to the layer.
type Answer = Option<Tensor<2>>;

#[allow(clippy::large_enum_variant, reason = "nearly every message is of that kind")]
enum Reply {
    Call(Call),
    End,
    Panic(Box<dyn Any + Send>),
    NoStack(io::Error),
}

#[allow(clippy::large_enum_variant, reason = "nearly every message is of that kind")]
enum Order<'scope> {
    Start(Box<dyn FnOnce() + Send + 'scope>),
    Resume(Answer),
}

type Message<'scope> = (usize, Order<'scope>, Sender<Reply>);

/// The threads that lanes run on. Each ends once this and its lanes are dropped.
pub(crate) struct Carriers<'scope> {
    threads: Vec<Sender<Message<'scope>>>,
    started: usize,
}

impl<'scope> Carriers<'scope> {
    pub fn new(scope: &'scope Scope<'scope, '_>) -> Result<Self> {
        let start = |_| {
            let (sender, messages) = channel();
            spawn(scope, move || carry(messages)).map(|_| sender)
        };
        let threads = (0..cores().min(ABREAST)).map(start).collect::<Result<_>>()?;
        Ok(Self { threads, started: 0 })
    }

    /// Runs `work` up to its first call.
    pub fn start(&mut self, work: impl FnOnce() + Send + 'scope) -> Result<Lane<'scope>> {
        let (id, (reply, replies)) = (self.started, channel());
        self.started += 1;
        let thread = self.threads[id % self.threads.len()].clone();
        let mut lane = Lane { id, thread, reply, replies, is_running: false, call: None };
        lane.send(Order::Start(Box::new(work)));
        lane.wait().map(|()| lane)
    }
}

/// A browser has neither threads nor stacks to switch between, so [`Carriers::new`] fails there.
#[cfg(target_family = "wasm")]
fn carry(_: Receiver<Message<'_>>) {}

#[cfg(not(target_family = "wasm"))]
fn carry(messages: Receiver<Message<'_>>) {
    let mut lanes = HashMap::new();
    for (id, order, replies) in messages {
        let answer = match order {
            Order::Resume(answer) => answer,
            Order::Start(work) => {
                let body = move |yielder: &Yielder<Answer, Call>, _| {
                    input_capture::with(&mut |call| yielder.suspend(call), work);
                };
                match DefaultStack::new(STACK_BYTES) {
                    Ok(stack) => {
                        // SAFETY: it is dropped in this function, so within what `work` borrows.
                        let lane = unsafe { Coroutine::with_stack_unchecked(stack, body) };
                        lanes.insert(id, lane);
                    }
                    Err(error) => _ = replies.send(Reply::NoStack(error)),
                }
                None
            }
        };
        let Some(mut lane) = lanes.remove(&id) else { continue };
        let reply = match catch_unwind(AssertUnwindSafe(|| lane.resume(answer))) {
            Ok(CoroutineResult::Yield(call)) => {
                lanes.insert(id, lane);
                Reply::Call(call)
            }
            Ok(CoroutineResult::Return(())) => Reply::End,
            Err(panic) => Reply::Panic(panic),
        };
        _ = replies.send(reply);
    }
}

pub(crate) struct Lane<'scope> {
    id: usize,
    thread: Sender<Message<'scope>>,
    reply: Sender<Reply>,
    replies: Receiver<Reply>,
    is_running: bool,
    /// Where it waits, unless it runs or has finished.
    pub call: Option<Call>,
}

impl<'scope> Lane<'scope> {
    fn send(&mut self, order: Order<'scope>) {
        self.is_running = self.thread.send((self.id, order, self.reply.clone())).is_ok();
    }

    /// Only a start can fail.
    fn wait(&mut self) -> Result<()> {
        match std::mem::take(&mut self.is_running).then(|| receive(&self.replies)).flatten() {
            Some(Reply::Call(call)) => self.call = Some(call),
            Some(Reply::Panic(panic)) if !thread::panicking() => resume_unwind(panic),
            Some(Reply::NoStack(error)) => return Err(error.into()),
            _ => {}
        }
        Ok(())
    }
}

/// After an error the lanes end one by one, in floats, as all at once might not fit in memory.
impl Drop for Lane<'_> {
    fn drop(&mut self) {
        _ = self.wait();
        advance(std::slice::from_mut(self), |_| false, |_| None);
    }
}

/// Answers each lane's calls until one for which `stops` holds.
pub(crate) fn advance(
    lanes: &mut [Lane<'_>],
    stops: impl Fn(&ParamId) -> bool,
    mut answer: impl FnMut(Call) -> Answer,
) {
    loop {
        for lane in lanes.iter_mut() {
            if let Some(call) = lane.call.take_if(|call| !stops(&call.weight)) {
                lane.send(Order::Resume(answer(call)));
            }
        }
        if !lanes.iter().any(|lane| lane.is_running) {
            return;
        }
        lanes.iter_mut().for_each(|lane| _ = lane.wait());
    }
}
