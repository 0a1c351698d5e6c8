# From the repository's root: docker build -f examples/deploy/Dockerfile -t kvrack:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package kvrack --features s3,valkey

FROM debian:bookworm-slim
# The certificates are for S3 and Valkey over TLS.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 9470 kvrack \
    && useradd --uid 9470 --gid kvrack --no-create-home --shell /usr/sbin/nologin kvrack \
    && install -d -o kvrack -g kvrack -m 0750 /run/kvrack \
    && install -d -o kvrack -g kvrack -m 0700 /var/lib/kvrack /var/cache/kvrack
COPY --from=build /src/target/release/kvrack /usr/local/bin/
COPY examples/deploy/kvrack.yaml /etc/kvrack/

ENV KVRACK_CONFIG=/etc/kvrack/kvrack.yaml \
    KVRACK_SERVER_HTTP=0.0.0.0:9470 \
    KVRACK_LOG=info \
    KVRACK_LOG_FORMAT=json
USER 9470:9470
EXPOSE 9470
ENTRYPOINT ["kvrack"]
CMD ["serve"]
