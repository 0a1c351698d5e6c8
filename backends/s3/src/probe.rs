//! Tries each permission at open, and tells a mistake in the config from an outage.

use std::{sync::Arc, time::Duration};

use kvrack_backend::{Buffer, Cursor, Error, Header, Result};
use tokio::time::Instant;

use crate::{
    bucket::Bucket,
    failure::{Failure, WRONG_CREDENTIALS},
    upload::Upload,
};

/// For all of it. The standard credential chain alone can take 3 s.
const TIME: Duration = Duration::from_secs(5);

const PUT: &str = "s3:PutObject";
const PUT_WITH_CHECKSUM: &str = "s3:PutObject with a checksum";
const DELETE: &str = "s3:DeleteObject";

/// A failure, with the permission that its request needs.
type Stop = (&'static str, Failure);

/// Fails on a mistake, and gives what the operator should know of anything less.
pub(crate) async fn run(bucket: &Bucket, read_only: bool) -> Result<Option<String>> {
    let Err((permission, failure)) = try_each(bucket, read_only).await else { return Ok(None) };
    let url = bucket.url(&bucket.names.root);
    match mistake(permission, &failure) {
        Some(mistake) if permission == DELETE => {
            Ok(Some(format!("{url}: clearing this tier will fail: {mistake}")))
        }
        Some(mistake) => Err(Error::config(format!("{url}: {mistake} ({failure})"))),
        None => {
            tracing::warn!("{url}: the bucket and its permissions are unchecked: {failure}");
            Ok(None)
        }
    }
}

async fn try_each(bucket: &Bucket, read_only: bool) -> Result<(), Stop> {
    let (name, deadline) = (format!("{}probe", bucket.names.root), Instant::now() + TIME);
    // First, since its errors have a body, and without it an absent key is a 403.
    bucket.list(&Cursor::default(), 1, deadline).await.map_err(|it| ("s3:ListBucket", it))?;
    match bucket.download(&name, &mut [0], deadline).await {
        Ok(_) | Err(Failure::Damaged(_)) => {}
        Err(failure) => return Err(("s3:GetObject", failure)),
    }
    if read_only {
        return Ok(());
    }
    let (header, payload) = (Header::default(), Arc::new(Buffer::from(vec![0])));
    let checksums = bucket.checksums;
    let upload = Upload { bucket, name: &name, header, payload, checksums, deadline };
    if let Err(failure) = upload.send().await {
        let is_suspect = checksums && matches!(failure.status(), Some(400 | 403 | 501));
        if is_suspect && (Upload { checksums: false, ..upload }).send().await.is_ok() {
            let _ = bucket.delete(&name, deadline).await;
            return Err((PUT_WITH_CHECKSUM, failure));
        }
        return Err((PUT, failure));
    }
    bucket.delete(&name, deadline).await.map_err(|failure| (DELETE, failure))
}

/// What is wrong and the fix, unless time may heal it.
fn mistake(permission: &str, failure: &Failure) -> Option<String> {
    let (status, code, message, region) = match failure {
        Failure::Refused { status, code, message, region } if failure.attempts() == 1 => {
            (*status, code.as_str(), message, region)
        }
        Failure::NoCredentials(_) => {
            let fix = "set options.access_key_id and secret_access_key, or correct what the \
                       standard AWS chain reads: its variables, profile, token file or process";
            return Some(fix.into());
        }
        // The TLS library's error arrives inside I/O errors, which pass on only its text.
        Failure::Unreachable(cause) if cause.contains("invalid peer certificate") => {
            let fix = "set options.ca_file to its CA, and options.endpoint to a name that it has";
            return Some(format!("the store's certificate is not trusted; {fix}"));
        }
        Failure::Unreachable(cause) if cause.contains("corrupt message") => {
            return Some(
                "the store does not speak TLS; start options.endpoint with http://".into(),
            );
        }
        _ => return None,
    };
    let is_wrong_region = matches!(status, 301 | 307)
        || matches!(code, "IllegalLocationConstraintException" | "InvalidRegion")
        || code == "AuthorizationHeaderMalformed" && message.contains("region");
    Some(match (status, code) {
        // A store that is full can still be read.
        (507, _) => return None,
        _ if permission == PUT_WITH_CHECKSUM => {
            "the store rejects checksums; set options.checksums to when_required".into()
        }
        _ if is_wrong_region => {
            let region = region.as_deref().unwrap_or("the bucket's");
            format!("the region is wrong; set options.region to {region}")
        }
        (_, "NoSuchBucket") => {
            "the bucket does not exist; create it, or correct options.bucket".into()
        }
        (_, "InvalidBucketName") => "the bucket's name is not valid; correct options.bucket".into(),
        (_, "RequestTimeTooSkewed") => "this host's clock differs from the store's; set it".into(),
        _ if status == 401 || WRONG_CREDENTIALS.contains(&code) => {
            "the credentials are wrong; correct options.access_key_id, secret_access_key and \
             session_token, or those of the standard AWS chain"
                .into()
        }
        (403, _) if permission == PUT => {
            format!("the permission {PUT} is missing; grant it, or set the tier's read_only")
        }
        (403, _) => format!("the permission {permission} is missing; grant it"),
        _ => format!("the store refused {permission}; check options.endpoint and path_style"),
    })
}
