//! A prompt as the fixtures describe one, and its payloads.

use kvrack::{Chain, Manager, Namespace, NamespaceBuilder, Scope, Wait};
use serde_json::Value;

use crate::release::{list, number, text};

pub(crate) fn namespace(described: &Value) -> NamespaceBuilder {
    let add_group = |builder: NamespaceBuilder, group: &Value| {
        builder.group(group.get("window").map(number), number(&group["ranks"]))
    };
    let start = Namespace::builder(text(&described["model"]));
    described.as_object().unwrap().iter().fold(start, |builder, (key, value)| match key.as_str() {
        "model" => builder,
        "revision" => builder.revision(text(value)),
        "dtype" => builder.dtype(text(value)),
        "layout" => builder.layout(text(value)),
        "adapter" => builder.adapter(text(value)),
        "salt" => builder.salt(text(value)),
        "chunk_tokens" => builder.chunk_tokens(number(value)),
        "groups" => list(value).iter().fold(builder, add_group),
        other => builder.field(other.strip_prefix("field.").unwrap(), text(value)),
    })
}

pub(crate) fn tokens(described: &Value) -> Vec<u32> {
    list(described).iter().map(|token| number(token) as u32).collect()
}

pub(crate) fn unhex(described: &Value) -> Vec<u8> {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
    text(described).as_bytes().chunks(2).map(byte).collect()
}

pub(crate) fn chain(prompt: &Value) -> Chain {
    let namespace = namespace(&prompt["namespace"]).build().unwrap();
    let chain = match (prompt.get("hashes"), prompt.get("names")) {
        (Some(hashes), _) => namespace.chain_of_hashes(list(hashes).iter().map(unhex)),
        (_, Some(names)) => namespace.opaque(list(names).iter().map(unhex)),
        _ => namespace.chain(&tokens(&prompt["tokens"])),
    };
    let chain = chain.unwrap();
    prompt
        .get("part")
        .map_or(chain.clone(), |it| chain.part(number(&it[0]), number(&it[1])).unwrap())
}

pub(crate) fn scope(described: &Value) -> Scope {
    match (described.get("model"), described.get("salt")) {
        (Some(model), _) => Scope::Model(text(model).into()),
        (_, Some(salt)) => Scope::Tenant(text(salt).into()),
        _ => Scope::All,
    }
}

pub(crate) fn payload(prompt: &Value, index: usize) -> Vec<u8> {
    let first = number(&prompt["seed"]) + 100 * index;
    let period = prompt.get("period").map_or(251, number);
    (first..first + number(&prompt["bytes"])).map(|at| (at % period) as u8).collect()
}

pub(crate) async fn put(manager: &Manager, prompt: &Value) {
    let chain = chain(prompt);
    let chunks: Vec<_> = (0..chain.len()).map(|index| payload(prompt, index)).collect();
    assert_eq!(manager.put(&chain, &chunks, Wait::ForRoom).await, Ok(chain.len()));
}

/// Asserts that every chunk loads with its bytes, or else that none is found.
pub(crate) async fn assert_held(manager: &Manager, prompt: &Value, is_held: bool) {
    let chain = chain(prompt);
    let (mut load, mut loaded) = (manager.lookup(&chain).await.load(0..chain.len()), 0);
    while let Some(chunk) = load.next().await {
        assert!(chunk.bytes().unwrap() == payload(prompt, loaded), "chunk {loaded} of {prompt}");
        loaded += 1;
    }
    assert_eq!(loaded, if is_held { chain.len() } else { 0 }, "{prompt}");
}
