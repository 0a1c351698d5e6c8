//! Checks of how the backend behaved in all the others. They come after it has closed.

use crate::{
    loans::Misuse,
    report::{Outcome, Stop, require},
    subject::Subject,
};

pub(super) async fn buffer_bounds(subject: &Subject<'_>) -> Outcome {
    never(subject, Misuse::Overrun)
}

pub(super) async fn put_payloads(subject: &Subject<'_>) -> Outcome {
    never(subject, Misuse::PayloadChanged)
}

pub(super) async fn returned_buffers(subject: &Subject<'_>) -> Outcome {
    never(subject, Misuse::LateWrite)
}

pub(super) async fn complete_once(subject: &Subject<'_>) -> Outcome {
    let strays = kvrack_loader::stray_completions() - subject.earlier_strays;
    require!(strays == 0, "a call that was not in flight was completed, {strays} times");
    Ok(())
}

fn never(subject: &Subject<'_>, misuse: Misuse) -> Outcome {
    subject.loans.first(misuse).map_or(Ok(()), |problem| Err(Stop::Fail(problem)))
}
