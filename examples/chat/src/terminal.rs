//! A conversation in a terminal. Ctrl-C cancels an answer, or leaves if there is none.

use std::io::{Write, stdout};

use anyhow::{Result, bail};
use kvrack_chat::{Failure, Message, Prompt, Request, Response, Service};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

pub(crate) async fn chat(service: &Service) -> Result<()> {
    let (mut lines, mut interrupts) = (crate::input_lines(), signal(SignalKind::interrupt())?);
    let mut messages = Vec::new();
    loop {
        eprint!("> ");
        let line = tokio::select! {
            line = lines.recv() => line,
            _ = interrupts.recv() => None,
        };
        let Some(line) = line else { return Ok(()) };
        let content = String::from_utf8_lossy(line.trim_ascii()).into();
        messages.push(Message { role: "user".into(), content });
        let prompt = Prompt::Messages(messages.clone());
        let request = Request { prompt, temperature: 0.3, ..Request::default() };
        let (sender, mut responses) = mpsc::unbounded_channel();
        let ticket = service.submit(request, move |response| drop(sender.send(response)));

        let mut content = String::new();
        let last = loop {
            tokio::select! {
                _ = interrupts.recv() => ticket.cancel(),
                response = responses.recv() => match response {
                    Some(Response::Token { text, .. }) => {
                        write!(stdout(), "{text}").and_then(|()| stdout().flush())?;
                        content += &text;
                    }
                    Some(Response::Prefill { .. }) => {}
                    last => break last,
                },
            }
        };
        writeln!(stdout())?;
        match last {
            Some(Response::Done { prompt_tokens, reused_tokens, .. }) => {
                eprintln!("[reused {reused_tokens} of {prompt_tokens} prompt tokens]");
                messages.push(Message { role: "assistant".into(), content });
            }
            Some(Response::Error { kind: Failure::Cancelled | Failure::TooLong, message }) => {
                eprintln!("[{message}]");
                messages.pop();
            }
            Some(Response::Error { message, .. }) => bail!(message),
            _ => bail!("the service gave no final response"),
        }
    }
}
