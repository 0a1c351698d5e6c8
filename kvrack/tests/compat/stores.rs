//! A `disk` store and an `mmap` store, as a crash leaves them between a clear's mark and its removals.

use std::{fs, path::Path};

use kvrack::Manager;
use serde_json::{Value, json};

use crate::{
    pages,
    prompt::{assert_held, put, scope},
    release::{Release, copy, list},
};

const BACKENDS: [&str; 2] = ["disk", "mmap"];

async fn open(release: &Release, backend: &str, store: &Path, state: &Path) -> Manager {
    let mut tier = json!({"type": backend, "capacity": "256KiB", "options": {"path": store}});
    if backend == "mmap" {
        tier["options"]["blob_size"] = "64KiB".into();
    }
    let key_file = tempfile::NamedTempFile::new().unwrap();
    kvrack::builder(release.config(tier, state, key_file.path())).open().await.unwrap()
}

/// A clear runs on a copy of the store, so that the original keeps the records that it voids.
async fn write(release: &Release, backend: &str) {
    let folder = release.create(backend);
    let (store, state) = (folder.join("store"), folder.join("state"));
    for step in list(&release.contents("stores")) {
        let scratch = tempfile::tempdir().unwrap();
        let manager = if let Some(target) = step.get("clear") {
            copy(&store, &scratch.path().join("store"));
            let manager = open(release, backend, &scratch.path().join("store"), &state).await;
            manager.clear(scope(target)).await.unwrap();
            manager
        } else {
            let manager = open(release, backend, &store, scratch.path()).await;
            match step.get("pages") {
                Some(pages) => pages::publish(&manager, pages).await,
                None => put(&manager, &step["put"]).await,
            }
            manager
        };
        manager.close().await.unwrap();
    }
    // The other files say where the copies lay.
    for file in fs::read_dir(state).unwrap().map(Result::unwrap) {
        if !file.file_name().to_str().unwrap().starts_with("cleared-") {
            fs::remove_file(file.path()).unwrap();
        }
    }
}

/// Without the marks every record loads, so it is they that hide the cleared ones.
async fn check(release: &Release, backend: &str) {
    let steps = release.contents("stores");
    for has_marks in [false, true] {
        let scratch = tempfile::tempdir().unwrap();
        let (store, state) = (scratch.path().join("store"), scratch.path().join("state"));
        copy(&release.path(backend).join("store"), &store);
        if has_marks {
            copy(&release.path(backend).join("state"), &state);
        }
        // The second life reads what the first has made of the store.
        for _life in 0..2 {
            let manager = open(release, backend, &store, &state).await;
            assert_holds(&manager, backend, list(&steps), has_marks).await;
            manager.close().await.unwrap();
        }
        if !has_marks {
            assert_clears(open(release, backend, &store, &state).await, list(&steps)).await;
        }
    }
}

async fn assert_holds(manager: &Manager, backend: &str, steps: &[Value], has_marks: bool) {
    for step in steps {
        if let Some(prompt) = step.get("put") {
            assert_held(manager, prompt, !(has_marks && step["cleared"] == true)).await;
        } else if let Some(pages) = step.get("pages") {
            pages::assert_held(manager, pages, backend == "mmap").await;
        }
    }
    let tier = manager.status().await.unwrap().tiers.remove(0);
    assert_eq!(tier.damaged_chunks, 0);
    let is_of_damage = |notice: &String| ["damaged", "lost"].iter().any(|it| notice.contains(it));
    assert!(!tier.notices.iter().any(is_of_damage), "{:?}", tier.notices);
}

/// A clear of today still tells old records by their model and their tenant.
async fn assert_clears(manager: Manager, steps: &[Value]) {
    let mut left: Vec<_> = steps.iter().filter_map(|step| step.get("put")).collect();
    for target in steps.iter().filter_map(|step| step["clear"].as_object()) {
        let (field, value) = target.iter().next().unwrap();
        manager.clear(scope(&target.clone().into())).await.unwrap();
        for prompt in &left {
            assert_held(&manager, prompt, prompt["namespace"][field] != *value).await;
        }
        left.retain(|prompt| prompt["namespace"][field] != *value);
    }
    manager.close().await.unwrap();
}

#[tokio::test]
async fn the_stores_of_every_release_open_and_keep_their_clears() {
    for release in Release::all() {
        for backend in BACKENDS {
            check(&release, backend).await;
        }
    }
}

#[tokio::test]
async fn stores_written_now_pass_the_same_checks() {
    let release = Release::draft();
    for backend in BACKENDS {
        write(&release, backend).await;
        check(&release, backend).await;
    }
}
