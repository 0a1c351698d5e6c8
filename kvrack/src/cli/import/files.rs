//! Tells Compose files and Kubernetes manifests from plain files, and reads each by its kind.

use std::path::{Path, PathBuf};

use kvrack_backend::Result;
use kvrack_manager::config::parse_yaml;
use serde_json::Value;

use super::{
    compose,
    container::{self, Container},
    kubernetes::{self, ConfigMaps},
    plain,
    setting::Setting,
};

enum Content {
    Plain(String),
    /// Its YAML documents.
    Deployment(Vec<Value>),
}

/// The settings of all files, each over those before it.
pub(super) fn read(files: &[PathBuf], wanted: Option<&str>) -> Result<Vec<Setting>> {
    let paths = files.iter().map(|it| if it == "-" { Path::new("/dev/stdin") } else { it });
    let files = paths.map(|path| Ok((path, content(path)?))).collect::<Result<Vec<_>>>()?;
    let mut maps = ConfigMaps::default();
    for (_, content) in &files {
        if let Content::Deployment(documents) = content {
            maps.add(documents);
        }
    }

    let mut found = containers(&files, Some(&maps))?;
    if !has_deployed_settings(&found) {
        found = containers(&files, None)?;
    }
    let deployment = files.iter().find(|(_, content)| matches!(content, Content::Deployment(_)));
    match deployment {
        Some((path, _)) if !has_deployed_settings(&found) => {
            Err(plain::has_no_settings(&path.display().to_string()))
        }
        _ => container::choose(found, wanted),
    }
}

/// Without `maps`, each ConfigMap stands for a container of its own.
fn containers(files: &[(&Path, Content)], maps: Option<&ConfigMaps>) -> Result<Vec<Container>> {
    let mut found = Vec::new();
    for (path, content) in files {
        let origin = path.display().to_string();
        match (content, maps) {
            (Content::Plain(text), _) => {
                found.push(Container { name: None, settings: plain::settings(text, &origin)? });
            }
            (Content::Deployment(documents), Some(maps)) => {
                found.extend(kubernetes::containers(documents, maps, &origin)?);
                for document in documents {
                    found.extend(compose::containers(document, path)?);
                }
            }
            (Content::Deployment(documents), None) => {
                found.extend(kubernetes::config_maps(documents, &origin)?);
            }
        }
    }
    Ok(found)
}

fn has_deployed_settings(containers: &[Container]) -> bool {
    containers.iter().any(|it| it.name.is_some() && !it.settings.is_empty())
}

fn content(path: &Path) -> Result<Content> {
    let text = plain::read(path)?;
    let is_deployment = |it: &Value| it["services"].is_object() || it["apiVersion"].is_string();
    let has_top_key = |key| text.lines().any(|line| line.starts_with(key));
    match documents(&text) {
        Ok(documents) if documents.iter().any(is_deployment) => Ok(Content::Deployment(documents)),
        Err(error) if has_top_key("services:") || has_top_key("apiVersion:") => {
            Err(error.context(path.display()))
        }
        _ => Ok(Content::Plain(text)),
    }
}

/// Each document of a YAML stream.
fn documents(text: &str) -> Result<Vec<Value>> {
    let lines: Vec<&str> = text.lines().collect();
    let (mut documents, mut before) = (Vec::new(), 0);
    for lines in lines.split(|line| line.trim_end() == "---" || line.starts_with("--- #")) {
        let text = lines.join("\n") + "\n";
        // The second reading only makes the error name the line of the file.
        documents.push(parse_yaml(&text).or_else(|_| parse_yaml(&("\n".repeat(before) + &text)))?);
        before += lines.len() + 1;
    }
    Ok(documents)
}
