//! A model's tokenizer, chat template and special tokens.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow};
use kvrack::primitives::RangePatternMatcher;
use minijinja::{Environment, ErrorKind, context, syntax::SyntaxConfig, value::Serde};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::{Message, Prompt, config::read_json};

pub(crate) struct Text {
    pub(crate) tokenizer: Tokenizer,
    /// The tokens that end a turn.
    pub(crate) stops: Vec<u32>,
    template: Option<String>,
    settings: Value,
    /// Finds `<think>` spans, and the token that ends one.
    thinking: Option<(RangePatternMatcher, i32)>,
}

impl Text {
    pub(crate) fn load(folder: &Path, config: &Value) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let unreadable = |error| anyhow!("{}: {error}", path.display());
        let mut tokenizer = Tokenizer::from_file(&path).map_err(unreadable)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
        let read = |file| read_json::<Value>(&folder.join(file)).map(Option::unwrap_or_default);
        let (settings, generation) =
            (read("tokenizer_config.json")?, read("generation_config.json")?);
        let template = fs::read_to_string(folder.join("chat_template.jinja")).ok();
        let template = template.or_else(|| settings["chat_template"].as_str().map(Into::into));

        let stops = [config, &generation].into_iter().map(|it| &it["eos_token_id"]);
        let stops = stops.flat_map(|it| it.as_array().map_or(std::slice::from_ref(it), |all| all));
        let mut stops: Vec<u32> = stops.filter_map(|it| it.as_u64()?.try_into().ok()).collect();
        stops.extend(tokenizer.token_to_id(special(&settings, "eos_token")));

        let marker = |name| tokenizer.token_to_id(name).map(u32::cast_signed);
        let thinking = match marker("<think>").zip(marker("</think>")) {
            Some((start, end)) => Some((RangePatternMatcher::new(&[start], &[end])?, end)),
            None => None,
        };
        Ok(Self { tokenizer, stops, template, settings, thinking })
    }

    pub(crate) fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        let encoded = match prompt {
            Prompt::Tokens(tokens) => return Ok(tokens.clone()),
            Prompt::Text(text) => self.tokenizer.encode_fast(text.as_str(), true),
            // A template writes its special tokens itself.
            Prompt::Messages(messages) => self.tokenizer.encode_fast(self.render(messages)?, false),
        };
        Ok(encoded.map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    /// With the settings and helpers that transformers gives a template.
    fn render(&self, messages: &[Message]) -> Result<String> {
        let template =
            self.template.as_ref().context("the model has no chat template; send text")?;
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        let values = context! {
            messages => Serde(messages),
            add_generation_prompt => true,
            bos_token => special(&self.settings, "bos_token"),
            eos_token => special(&self.settings, "eos_token"),
        };
        jinja.render_str(template, values).map_err(|error| anyhow!("the chat template: {error}"))
    }

    /// How many tokens come before the first `<think>` span. Later turns drop the span, so nothing
    /// from there on would be asked for again.
    pub(crate) fn worth_keeping(&self, tokens: &[u32]) -> usize {
        let Some((matcher, end)) = &self.thinking else { return tokens.len() };
        // An answer that was cut short leaves its span open.
        let closed: Vec<_> = tokens.iter().map(|it| it.cast_signed()).chain([*end]).collect();
        matcher.matches(&closed).next().map_or(tokens.len(), |span| span.start)
    }
}

fn special<'a>(settings: &'a Value, name: &str) -> &'a str {
    let token = &settings[name];
    token.as_str().or(token["content"].as_str()).unwrap_or_default()
}
