//! What goes into the service, and what comes out.

use serde::{Deserialize, Serialize};

/// One turn of a conversation.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

/// What a model is to continue.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "prompt must be a string, a list of tokens or a list of messages")]
pub enum Prompt {
    /// Text, as it is.
    Text(String),
    /// Tokens, as they are.
    Tokens(Vec<u32>),
    /// A conversation, which goes through the model's chat template.
    Messages(Vec<Message>),
}

/// A prompt, and how to answer it.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    /// One of the service's models. With none, its first.
    pub model: Option<String>,
    /// What to continue.
    pub prompt: Prompt,
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// At 0 the likeliest token is always taken.
    pub temperature: f32,
    /// Makes sampling repeatable.
    pub seed: Option<u64>,
    /// Requests share cached tokens only under the same salt.
    pub salt: String,
    /// Whether to report the logits that each token was drawn from.
    pub logits: bool,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            model: None,
            prompt: Prompt::Tokens(Vec::new()),
            max_tokens: 512,
            temperature: 0.0,
            seed: None,
            salt: String::new(),
            logits: false,
        }
    }
}

/// A part of an answer. Each request ends with exactly one `Done` or `Error`.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Response {
    /// Comes before each step over the prompt.
    Prefill {
        /// Tokens that have their KV, reused ones included.
        ready_tokens: usize,
        /// Tokens in the prompt.
        prompt_tokens: usize,
    },
    /// A generated token.
    Token {
        /// Its number in the vocabulary.
        token: u32,
        /// The characters that it completes, which may be none.
        text: String,
        /// If the request asked for them.
        #[serde(skip_serializing_if = "Option::is_none")]
        logits: Option<Vec<f32>>,
    },
    /// The answer has ended, whether or not it could be cached.
    Done {
        /// Why it ended.
        finish: Finish,
        /// Tokens in the prompt.
        prompt_tokens: usize,
        /// How many of them came from the cache.
        reused_tokens: usize,
        /// How many leading tokens of the prompt and the answer are now cached and flushed.
        cached_tokens: usize,
        /// Why storing or flushing failed. `cached_tokens` is then 0.
        #[serde(skip_serializing_if = "Option::is_none")]
        cache_error: Option<String>,
    },
    /// The request has failed.
    Error {
        /// For programs.
        kind: Failure,
        /// For people.
        message: String,
    },
}

impl Response {
    /// Whether it is the last of its request.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Done { .. } | Self::Error { .. })
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// The model ended its turn.
    Stop,
    /// It reached `max_tokens`, or the end of the model's context.
    Length,
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Failure {
    /// The request makes no sense.
    BadRequest,
    /// The prompt leaves no room in the model's context.
    TooLong,
    /// The service has no model of that name.
    UnknownModel,
    /// The model could not be fetched or loaded.
    BadModel,
    /// Too many requests wait already.
    QueueFull,
    /// Its ticket was cancelled.
    Cancelled,
    /// The service is stopping.
    Shutdown,
    /// A fault of the service, such as a panic.
    Internal,
}

impl Failure {
    /// The final response for it.
    pub fn because(self, why: impl std::fmt::Display) -> Response {
        Response::Error { kind: self, message: format!("{why:#}") }
    }
}
