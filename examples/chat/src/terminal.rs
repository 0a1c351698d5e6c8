//! A conversation in a terminal. Ctrl-C cancels an answer, or leaves if there is none.

use std::io::{stderr, stdout};

use anyhow::{Result, bail};
use kvrack_chat::{Failure, Message, Prompt, Request, Response, Service};

use crate::{
    console::{Signals, input_lines},
    outbox::Outbox,
};

pub(crate) async fn chat(service: &Service) -> Result<()> {
    let (mut signals, mut lines, mut outbox) = (Signals::new()?, input_lines(), Outbox::new());
    let mut messages = Vec::new();
    loop {
        signals.write(stderr(), "> ").await?;
        let line = tokio::select! {
            biased;
            () = signals.wait() => None,
            line = lines.recv() => line,
        };
        let Some(line) = line else { return signals.write(stderr(), "\n").await };
        let content = String::from_utf8_lossy(line?.trim_ascii()).into();
        messages.push(Message { role: "user".into(), content });
        let prompt = Prompt::Messages(messages.clone());
        let request = Request { prompt, temperature: 0.3, ..Request::default() };
        let ticket = service.submit(request, outbox.responder(()));

        let (mut content, mut cancelled) = (String::new(), false);
        let last = loop {
            tokio::select! {
                biased;
                () = signals.wait(), if !cancelled => {
                    ticket.cancel();
                    cancelled = true;
                }
                next = outbox.next() => match next.map(|it| it.1) {
                    Some(Response::Token { text, .. }) => {
                        content += &text;
                        signals.write(stdout(), text).await?;
                    }
                    Some(Response::Prefill { .. }) => {}
                    last => break last,
                },
            }
        };
        signals.write(stdout(), "\n").await?;
        let note = match last {
            Some(Response::Done { prompt_tokens, reused_tokens, cache_error, .. }) => {
                messages.push(Message { role: "assistant".into(), content });
                let failure = cache_error.map(|it| format!("; not cached: {it}"));
                let failure = failure.unwrap_or_default();
                format!("reused {reused_tokens} of {prompt_tokens} prompt tokens{failure}")
            }
            Some(Response::Error { kind: Failure::Cancelled | Failure::TooLong, message }) => {
                messages.pop();
                message
            }
            Some(Response::Error { message, .. }) => bail!(message),
            _ => bail!("the service gave no final response"),
        };
        signals.write(stderr(), format!("[{note}]\n")).await?;
        signals.forget_interrupt();
    }
}
