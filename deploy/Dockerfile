# One image for both roles. From the top of the checkout:
#   docker build --platform linux/amd64 --file deploy/Dockerfile --tag warren .

FROM rust:1.95.0-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --package warren \
    && install -D target/release/warren /opt/warren/warren
# The guest and the programs that a node runs, so that it starts without a network.
RUN /opt/warren/warren bundle /opt/warren/bundle

# The releases that crates/guest-image/src/firecracker/release.rs pins. Otherwise nodes would download them.
FROM debian:bookworm-slim AS firecracker
ARG RELEASES=https://github.com/firecracker-microvm/firecracker/releases/download
ADD --checksum=sha256:06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558 \
    ${RELEASES}/v1.17.0/firecracker-v1.17.0-x86_64.tgz /v1.17.0.tgz
ADD --checksum=sha256:382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6 \
    ${RELEASES}/v1.16.1/firecracker-v1.16.1-x86_64.tgz /v1.16.1.tgz
RUN for version in v1.17.0 v1.16.1; do \
        tar --extract --file "/${version}.tgz" --directory /tmp || exit; \
        for program in firecracker jailer; do \
            install -D "/tmp/release-${version}-x86_64/${program}-${version}-x86_64" \
                "/${version}/${program}" || exit; \
        done; \
    done

FROM debian:bookworm-slim
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --no-create-home --shell /usr/sbin/nologin warren \
    && install --directory --owner warren --mode 700 /var/lib/warren \
    && ln --symbolic /opt/warren/warren /usr/local/bin/warren
COPY --from=build /opt/warren/ /opt/warren/
COPY --from=firecracker /v1.17.0/ /usr/local/bin/
# Only for the memory that Warren 0.1 saved.
COPY --from=firecracker /v1.16.1/ /opt/warren/bundle/firecracker-v1.16.1/
COPY LICENSE /usr/share/doc/warren/

# Enough for control. A node must be started as root.
USER 65532
EXPOSE 7420 7421 7422
ENTRYPOINT ["warren"]
CMD ["serve"]
