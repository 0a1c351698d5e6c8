//! Serves a program: a request on each line of standard input, a response on each line of output.

use std::{collections::HashMap, io::stdout, sync::Arc};

use anyhow::{Context, Result, ensure};
use kvrack_chat::{Failure, Request, Response, Service, Ticket};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    console::{Signals, input_lines},
    outbox::Outbox,
};

/// The requests whose final response is yet to be written. A malformed one has no ticket.
type Open = HashMap<Arc<Value>, Option<Ticket>>;

#[derive(Serialize)]
struct Line<'a> {
    id: &'a Value,
    #[serde(flatten)]
    response: &'a Response,
}

/// At the end of input it finishes what it has. SIGINT and SIGTERM end that at once.
pub(crate) async fn serve(service: &Service) -> Result<()> {
    let (mut signals, mut lines, mut outbox) = (Signals::new()?, input_lines(), Outbox::new());
    let (mut open, mut reading, mut stopped) = (Open::new(), true, false);
    while reading || !open.is_empty() {
        let room = outbox.has_room();
        let (id, response) = tokio::select! {
            biased;
            () = signals.wait(), if !stopped => {
                service.stop();
                (reading, stopped) = (false, true);
                continue;
            }
            line = lines.recv(), if reading && room => {
                reading = line.is_some();
                match line.map(|line| accept(&line?, service, &mut open, &outbox)) {
                    Some(Err(error)) => (Arc::new(Value::Null), Failure::BadRequest.because(error)),
                    _ => continue,
                }
            }
            Some(next) = outbox.next() => next,
        };
        let line = serde_json::to_string(&Line { id: &id, response: &response })?;
        signals.write(stdout(), line + "\n").await?;
        if response.is_final() {
            open.remove(&id);
        }
    }
    Ok(())
}

/// It fails for a line that has no id of its own to be answered under.
fn accept(
    line: &[u8],
    service: &Service,
    open: &mut Open,
    outbox: &Outbox<Arc<Value>>,
) -> Result<()> {
    let mut fields: Map<_, _> = serde_json::from_slice(line).context("send a JSON object")?;
    let cancel = fields.remove("cancel");
    if let Some(id) = cancel.as_ref().filter(|_| fields.is_empty()) {
        // The request may have ended in the meantime.
        open.get(id).into_iter().flatten().for_each(Ticket::cancel);
        return Ok(());
    }
    let alone = "cancel must be the only field of its line";
    let missing = if cancel.is_some() { alone } else { "give the request an id" };
    let id = Arc::new(fields.remove("id").filter(|it| !it.is_null()).context(missing)?);
    ensure!(!open.contains_key(&id), "the id {id} is in use; give each request its own");
    let request = match cancel {
        Some(_) => Err(alone.to_owned()),
        None => serde_json::from_value::<Request>(fields.into()).map_err(|it| it.to_string()),
    };
    let mut respond = outbox.responder(id.clone());
    let ticket = match request {
        Ok(request) => Some(service.submit(request, respond)),
        Err(why) => {
            respond(Failure::BadRequest.because(why));
            None
        }
    };
    open.insert(id, ticket);
    Ok(())
}
