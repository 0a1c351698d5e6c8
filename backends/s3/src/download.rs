//! Reads an object into a buffer, whole or in parallel ranges.

use aws_sdk_s3::{Client, operation::get_object::GetObjectOutput, primitives::ByteStream};
use futures_util::future::try_join_all;
use kvrack_backend::Header;
use tokio::time::Instant;

use crate::{
    bucket::{Bucket, header_of, length},
    failure::Failure,
};

/// An object that is replaced during each of this many reads is a miss.
const ROUNDS: usize = 3;

/// Which object a range came from.
#[derive(PartialEq)]
pub(crate) struct Version {
    pub(crate) header: Header,
    pub(crate) len: usize,
    etag: Option<String>,
}

enum Answer {
    Bytes(Version),
    /// The range starts after the object's end.
    Beyond,
    Absent,
}

struct Download<'a> {
    bucket: &'a Bucket,
    name: &'a str,
    room: usize,
    deadline: Instant,
}

impl Bucket {
    /// All ranges go out at once, to the end of the buffer, which is seldom past the object's.
    pub(crate) async fn download(
        &self,
        name: &str,
        into: &mut [u8],
        deadline: Instant,
    ) -> Result<Option<Version>, Failure> {
        let download = Download { bucket: self, name, room: into.len(), deadline };
        for _ in 0..ROUNDS {
            let (first, rest) = into.split_at_mut(self.part_size.min(download.room));
            let parts = [first].into_iter().chain(rest.chunks_mut(self.part_size)).enumerate();
            let ranges: Vec<_> =
                parts.map(|(index, part)| download.range(index * self.part_size, part)).collect();
            let mut answers = try_join_all(ranges).await?.into_iter();
            let version = match answers.next() {
                Some(Answer::Bytes(version)) => version,
                Some(Answer::Beyond) => return Err(Failure::Damaged("the object is empty".into())),
                _ => return Ok(None),
            };
            let mut others = answers.take(version.len.div_ceil(self.part_size) - 1);
            if others.all(|answer| matches!(answer, Answer::Bytes(other) if other == version)) {
                return Ok(Some(version));
            }
        }
        Ok(None)
    }
}

impl Download<'_> {
    async fn range(&self, start: usize, into: &mut [u8]) -> Result<Answer, Failure> {
        let mut attempts = self.bucket.reads.enter(self.deadline).await?;
        loop {
            match attempts.make(Box::pin(self.attempt(attempts.client(), start, into))).await {
                None => {}
                Some(Err(failure)) if failure.is_absent() => return Ok(Answer::Absent),
                Some(Err(failure)) if failure.status() == Some(416) => return Ok(Answer::Beyond),
                Some(result) => return result.map(Answer::Bytes),
            }
        }
    }

    async fn attempt(&self, s3: Client, start: usize, into: &mut [u8]) -> Result<Version, Failure> {
        let Self { bucket, name, room, .. } = *self;
        let range =
            (into.len() < room).then(|| format!("bytes={start}-{}", start + into.len() - 1));
        let get = s3.get_object().bucket(&bucket.name).key(name);
        let object = get.set_range(range).send().await?;
        let (first, sent, len) = extent(&object)?;
        let header = header_of(object.metadata(), len)?;
        if len > room {
            let problem = format!("the object has {len} bytes, and at most {room} were asked for");
            return Err(Failure::Damaged(problem));
        }
        if first != start || sent != into.len().min(len.saturating_sub(start)) {
            return Err(unusable_ranges("it is not the range that was asked for"));
        }
        if sent < len && object.e_tag.is_none() {
            return Err(unusable_ranges("a range has no ETag"));
        }
        receive(object.body, &mut into[..sent]).await?;
        Ok(Version { header, len, etag: object.e_tag })
    }
}

/// Where an answer's bytes start, how many it has, and how many the object has.
///
/// The SDK keeps the status to itself, but only a 206 has a `Content-Range`.
fn extent(object: &GetObjectOutput) -> Result<(usize, usize, usize), Failure> {
    let sent = length(object.content_length)?;
    let Some(range) = object.content_range() else { return Ok((0, sent, sent)) };
    let parse = || {
        let (first, rest) = range.strip_prefix("bytes ")?.split_once('-')?;
        Some((first.parse().ok()?, sent, rest.split_once('/')?.1.parse().ok()?))
    };
    parse().ok_or_else(|| unusable_ranges("its Content-Range is not valid"))
}

fn unusable_ranges(problem: &str) -> Failure {
    Failure::Broken(format!("{problem}; a part_size above the chunks' size needs no ranges"))
}

/// Fills `into` with exactly the body.
pub(crate) async fn receive(mut body: ByteStream, mut into: &mut [u8]) -> Result<(), Failure> {
    let wrong_length = || Failure::Broken("the body is not of its stated length".into());
    while let Some(bytes) = body.try_next().await? {
        into.split_off_mut(..bytes.len()).ok_or_else(wrong_length)?.copy_from_slice(&bytes);
    }
    if into.is_empty() { Ok(()) } else { Err(wrong_length()) }
}
