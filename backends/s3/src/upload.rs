//! Writes an object, whole or in parallel parts.
//!
//! No write is conditional: the manager has just asked for the key, and a damaged object must be
//! replaced.

use std::{ops::Range, sync::Arc, time::Duration};

use aws_sdk_s3::types::{ChecksumAlgorithm, CompletedMultipartUpload, CompletedPart};
use aws_smithy_types::base64;
use crc_fast::CrcAlgorithm;
use futures_util::future::join_all;
use kvrack_backend::{Buffer, Header};
use tokio::time::Instant;

use crate::{body, bucket::Bucket, failure::Failure, format};

/// Parts cost two more requests, one before them and one after, which two parts do not win back.
const WHOLE_UP_TO_PARTS: usize = 2;

/// The time for an abort, which most often follows a missed deadline.
const ABORT_TIME: Duration = Duration::from_millis(500);

pub(crate) struct Upload<'a> {
    pub(crate) bucket: &'a Bucket,
    pub(crate) name: &'a str,
    pub(crate) header: Header,
    /// In host memory.
    pub(crate) payload: Arc<Buffer>,
    pub(crate) checksums: bool,
    pub(crate) deadline: Instant,
}

impl Upload<'_> {
    pub(crate) async fn send(&self) -> Result<(), Failure> {
        match self.payload.len().div_ceil(self.bucket.part_size) {
            ..=WHOLE_UP_TO_PARTS => self.whole().await,
            count => self.in_parts(count).await,
        }
    }

    async fn whole(&self) -> Result<(), Failure> {
        let len = self.payload.len();
        let checksum = self.checksum(0..len);
        let put = self.bucket.writes.send(self.deadline, |s3| {
            (s3.put_object().bucket(&self.bucket.name).key(self.name))
                .set_metadata(Some(format::metadata(&self.header)))
                .set_checksum_crc32(checksum.clone())
                .content_length(len as i64)
                .body(body::of(&self.payload, 0..len))
                .send()
        });
        put.await.map(drop)
    }

    async fn in_parts(&self, count: usize) -> Result<(), Failure> {
        let Bucket { name: bucket, writes, .. } = self.bucket;
        let create = writes.send(self.deadline, |s3| {
            (s3.create_multipart_upload().bucket(bucket).key(self.name))
                .set_metadata(Some(format::metadata(&self.header)))
                .set_checksum_algorithm(self.checksums.then_some(ChecksumAlgorithm::Crc32))
                .send()
        });
        let id = create.await?.upload_id;
        let id = id.ok_or_else(|| Failure::Broken("it has no upload id".into()))?;
        let result = self.fill_and_complete(&id, count).await;
        if result.is_err() {
            // Not among the writes, whose places may all be taken by the stall that caused this.
            let deadline = self.deadline.max(Instant::now() + ABORT_TIME);
            let abort = self.bucket.lookups.send(deadline, |s3| {
                s3.abort_multipart_upload().bucket(bucket).key(self.name).upload_id(&id).send()
            });
            if let Some(failure) = abort.await.err().filter(|failure| !failure.is_absent()) {
                let url = self.bucket.url(self.name);
                tracing::warn!("{url}: parts stay until a lifecycle rule removes them: {failure}");
            }
        }
        result
    }

    async fn fill_and_complete(&self, id: &str, count: usize) -> Result<(), Failure> {
        // Every part ends first, since one that is in flight can outlive an abort.
        let parts = join_all((0..count).map(|index| self.part(id, index))).await;
        let parts = parts.into_iter().collect::<Result<_, _>>()?;
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
        let complete = self.bucket.writes.send(self.deadline, |s3| {
            let request = s3.complete_multipart_upload().bucket(&self.bucket.name).key(self.name);
            request.upload_id(id).multipart_upload(parts.clone()).send()
        });
        complete.await.map(drop)
    }

    async fn part(&self, id: &str, index: usize) -> Result<CompletedPart, Failure> {
        let (start, number) = (index * self.bucket.part_size, index as i32 + 1);
        let range = start..self.payload.len().min(start + self.bucket.part_size);
        let checksum = self.checksum(range.clone());
        let put = self.bucket.writes.send(self.deadline, |s3| {
            (s3.upload_part().bucket(&self.bucket.name).key(self.name))
                .upload_id(id)
                .part_number(number)
                .set_checksum_crc32(checksum.clone())
                .content_length(range.len() as i64)
                .body(body::of(&self.payload, range.clone()))
                .send()
        });
        let part = CompletedPart::builder().set_e_tag(put.await?.e_tag);
        Ok(part.part_number(number).set_checksum_crc32(checksum).build())
    }

    /// Given up front, it goes in a header. The SDK would recode the body to add a trailer.
    fn checksum(&self, range: Range<usize>) -> Option<String> {
        let bytes = self.payload.bytes().ok().filter(|_| self.checksums)?;
        let sum = crc_fast::checksum(CrcAlgorithm::Crc32IsoHdlc, &bytes[range]) as u32;
        Some(base64::encode(sum.to_be_bytes()))
    }
}
