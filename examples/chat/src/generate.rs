//! Answers one request: reuse a prefix, compute the rest, stream tokens, publish.

use anyhow::{Context, Result, anyhow};
use kvrack::{Manager, radix::Sequence};
use tokio::runtime::Handle;

use crate::{Failure, Finish, Request, Response, model::Model};

/// Tokens in one step over a prompt. A cancellation is seen between steps.
const PREFILL_STEP: usize = 256;

pub(crate) struct Generation<'a> {
    pub(crate) model: &'a Model,
    pub(crate) request: &'a Request,
    pub(crate) respond: &'a mut dyn FnMut(Response),
    /// Gives the final response of a request that is to stop.
    pub(crate) interruption: &'a dyn Fn() -> Option<Response>,
}

enum Ending {
    Finished(Finish),
    Interrupted(Response),
}

impl Generation<'_> {
    /// Gives the final response.
    pub(crate) fn run(mut self, manager: &Manager, tokio: &Handle) -> Result<Response> {
        let Model { network, text, cache } = self.model;
        let prompt = match text.encode(&self.request.prompt) {
            Ok(prompt) => prompt,
            Err(error) => return Ok(Failure::BadRequest.because(error)),
        };
        let (context, words) = (network.config.max_position_embeddings, network.config.vocab_size);
        if prompt.len() >= context {
            let why = format!("the prompt has {} tokens; keep it under {context}", prompt.len());
            return Ok(Failure::TooLong.because(why));
        }
        if let Some(token) = prompt.iter().find(|it| **it as usize >= words) {
            let why = format!("the prompt has token {token}; the vocabulary has {words}");
            return Ok(Failure::BadRequest.because(why));
        }
        // The last token is computed in any case, for its logits.
        let Some((_, known)) = prompt.split_last() else {
            return Ok(Failure::BadRequest.because("the prompt is empty"));
        };
        let mut sequence = match tokio.block_on(cache.sequence(&self.request.salt, known)) {
            Ok(sequence) => sequence,
            Err(error) => return Ok(Failure::BadRequest.because(error)),
        };
        let (prompt_tokens, reused_tokens) = (prompt.len(), sequence.len());
        let ending = self.answer(&mut sequence, &prompt)?;

        // What a cancelled request computed is kept too. A failing cache costs no answer.
        let kept = tokio.block_on(async {
            let published = sequence.publish(text.worth_keeping(sequence.tokens())).await?;
            manager.flush().await?;
            // Counted again, as a write that failed may have been reported to another worker's flush.
            let found = cache.sequence(&self.request.salt, &sequence.tokens()[..published]).await?;
            anyhow::Ok(found.len())
        });
        let (cached_tokens, cache_error) = match kept {
            Ok(tokens) => (tokens, None),
            Err(error) => (0, Some(error.to_string())),
        };
        Ok(match ending {
            Ending::Finished(finish) => {
                Response::Done { finish, prompt_tokens, reused_tokens, cached_tokens, cache_error }
            }
            Ending::Interrupted(last) => last,
        })
    }

    fn answer(&mut self, sequence: &mut Sequence, prompt: &[u32]) -> Result<Ending> {
        let Model { network, text, .. } = self.model;
        let (prompt_tokens, reused_tokens) = (prompt.len(), sequence.len());
        let mut logits = Vec::new();
        for step in prompt[reused_tokens..].chunks(PREFILL_STEP) {
            (self.respond)(Response::Prefill { ready_tokens: sequence.len(), prompt_tokens });
            if let Some(last) = (self.interruption)() {
                return Ok(Ending::Interrupted(last));
            }
            logits = forward(self.model, sequence, step)?;
        }

        let mut random =
            self.request.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        // It holds back the bytes of a character until a later token completes it.
        let mut decoder = text.tokenizer.decode_stream(true);
        let room = network.config.max_position_embeddings - prompt_tokens;
        for left in (0..self.request.max_tokens.min(room)).rev() {
            let token = sample(&logits, self.request.temperature, &mut random)?;
            let piece = decoder.step(token).map_err(|error| anyhow!(error))?.unwrap_or_default();
            let shown = self.request.logits.then(|| logits.clone());
            (self.respond)(Response::Token { token, text: piece, logits: shown });
            if text.stops.contains(&token) {
                return Ok(Ending::Finished(Finish::Stop));
            }
            if let Some(last) = (self.interruption)() {
                return Ok(Ending::Interrupted(last));
            }
            if left > 0 {
                logits = forward(self.model, sequence, &[token])?;
            }
        }
        Ok(Ending::Finished(Finish::Length))
    }
}

/// On one of rayon's threads, which spares each of a step's many parallel parts a hand-over.
fn forward(model: &Model, sequence: &mut Sequence, tokens: &[u32]) -> Result<Vec<f32>> {
    rayon::scope(|_| model.network.forward(sequence, tokens))
}

/// The largest logit under Gumbel noise is a draw from their softmax.
fn sample(logits: &[f32], temperature: f32, random: &mut fastrand::Rng) -> Result<u32> {
    let mut noise = || match temperature > 0.0 {
        true => -f64::from(temperature) * (-random.f64().ln()).ln(),
        false => 0.0,
    };
    let scores = logits.iter().map(|it| f64::from(*it) + noise()).zip(0..);
    let best = scores.filter(|it| it.0.is_finite()).max_by(|a, b| a.0.total_cmp(&b.0));
    Ok(best.context("the model gave no finite logit; check its weights, or keep the KV as f32")?.1)
}
