//! The conformance suite, and what it cannot know of files.

use std::os::unix::fs::MetadataExt;

use kvrack_sdk::serde_json::json;

use super::*;

const KEY: Key = Key::new([0xab; 32]);

fn settings(path: &Path) -> Settings {
    Settings::new("files", None, json!({"path": path}))
}

async fn put(backend: &dyn Backend) -> Result<()> {
    let record = Record { key: KEY, header: Header::new(b"head")?, payload: vec![7; 99].into() };
    backend.put(vec![record]).await.remove(0)
}

#[tokio::test]
async fn it_conforms() {
    let folder = tempfile::tempdir().unwrap();
    kvrack::conformance::run(&FilesFactory, &settings(folder.path())).await.assert_passed();
}

#[tokio::test]
async fn only_the_owner_can_read_the_chunks() {
    let folder = tempfile::tempdir().unwrap();
    let root = folder.path().join("chunks");
    put(&*FilesFactory.open(&settings(&root)).await.unwrap()).await.unwrap();
    for path in root.join(format!("ab/{KEY}")).ancestors().take(3) {
        assert_eq!(path.metadata().unwrap().mode() & 0o077, 0, "{path:?}");
    }
}

#[tokio::test]
async fn a_read_only_tier_creates_no_folder() {
    let folder = tempfile::tempdir().unwrap();
    let writer = settings(&folder.path().join("chunks"));
    let mut reader = writer.clone();
    reader.read_only = true;
    assert_eq!(FilesFactory.open(&reader).await.err().unwrap().kind(), ErrorKind::Config);

    put(&*FilesFactory.open(&writer).await.unwrap()).await.unwrap();
    let reader = FilesFactory.open(&reader).await.unwrap();
    assert_eq!(reader.contains(vec![KEY]).await, [Ok(Some(99))]);
}

#[tokio::test]
async fn a_file_that_holds_no_record_is_a_miss() {
    let folder = tempfile::tempdir().unwrap();
    let backend = FilesFactory.open(&settings(folder.path())).await.unwrap();
    put(&*backend).await.unwrap();
    for junk in [&b""[..], b"\x04he", b"\x04head", &[0xff; 999]] {
        fs::write(folder.path().join(format!("ab/{KEY}")), junk).unwrap();
        assert_eq!(backend.contains(vec![KEY]).await, [Ok(None)]);
    }
}

#[test]
fn a_stale_handle_is_a_miss_and_a_refusal_is_not() {
    let judge = |kind: io::ErrorKind| unless_gone::<()>(Err(kind.into()));
    assert_eq!(judge(io::ErrorKind::StaleNetworkFileHandle), Ok(None));
    assert!(judge(io::ErrorKind::PermissionDenied).is_err());
}
