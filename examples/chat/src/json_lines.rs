//! Serves a program: a request on each line of standard input, a response on each line of output.

use std::{
    collections::HashMap,
    io::{Write, stdout},
};

use anyhow::{Context, Result, ensure};
use kvrack_chat::{Failure, Request, Response, Service, Ticket};
use serde::Serialize;
use serde_json::{Map, Value};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

/// At the end of input it finishes what it has. SIGINT and SIGTERM end that at once.
pub(crate) async fn serve(service: &Service) -> Result<()> {
    let mut interrupts = signal(SignalKind::interrupt())?;
    let mut terminations = signal(SignalKind::terminate())?;
    let (mut lines, mut reading) = (crate::input_lines(), true);
    let (sender, mut responses) = mpsc::unbounded_channel();
    let mut open = HashMap::new();
    while reading || !open.is_empty() {
        let signalled = async {
            tokio::select! {
                _ = interrupts.recv() => {}
                _ = terminations.recv() => {}
            }
        };
        tokio::select! {
            () = signalled => {
                service.stop();
                reading = false;
            }
            Some((id, response)) = responses.recv() => {
                write(&id, &response)?;
                if response.is_final() {
                    open.remove(&id);
                }
            }
            line = lines.recv(), if reading => match line {
                None => reading = false,
                Some(line) => {
                    if let Err(error) = accept(&line, service, &mut open, &sender) {
                        write(&Value::Null, &Failure::BadRequest.because(error))?;
                    }
                }
            },
        }
    }
    Ok(())
}

/// It fails for a line that has no id of its own to be answered under.
fn accept(
    line: &[u8],
    service: &Service,
    open: &mut HashMap<Value, Ticket>,
    sender: &mpsc::UnboundedSender<(Value, Response)>,
) -> Result<()> {
    let mut fields: Map<_, _> = serde_json::from_slice(line).context("send a JSON object")?;
    if let Some(id) = fields.get("cancel") {
        // The request may have ended in the meantime.
        open.get(id).into_iter().for_each(Ticket::cancel);
        return Ok(());
    }
    let id = fields.remove("id").filter(|it| !it.is_null()).context("give the request an id")?;
    ensure!(!open.contains_key(&id), "the id {id} is in use; give each request its own");
    match serde_json::from_value::<Request>(fields.into()) {
        Ok(request) => {
            let (sender, tag) = (sender.clone(), id.clone());
            open.insert(
                id,
                service.submit(request, move |it| drop(sender.send((tag.clone(), it)))),
            );
            Ok(())
        }
        Err(error) => write(&id, &Failure::BadRequest.because(error)),
    }
}

fn write(id: &Value, response: &Response) -> Result<()> {
    #[derive(Serialize)]
    struct Line<'a> {
        id: &'a Value,
        #[serde(flatten)]
        response: &'a Response,
    }
    Ok(writeln!(stdout(), "{}", serde_json::to_string(&Line { id, response })?)?)
}
