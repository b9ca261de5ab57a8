FROM rust:1.95-trixie AS build
COPY . /source
RUN cargo install --locked --path /source --root /usr/local

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates nats-server \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/remuda /usr/local/bin/
ENTRYPOINT ["remuda"]
