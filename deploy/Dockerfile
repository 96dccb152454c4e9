# One image for both roles. From the top of the checkout:
#   docker build --platform linux/amd64 --file deploy/Dockerfile --tag warren .

FROM rust:1.95.0-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked --package warren \
    && install -D target/release/warren /programs/warren

# The release that crates/image/src/firecracker.rs pins. Otherwise each node would download it.
FROM debian:bookworm-slim AS firecracker
ARG FIRECRACKER=v1.16.1
ADD --checksum=sha256:382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6 \
    https://github.com/firecracker-microvm/firecracker/releases/download/${FIRECRACKER}/firecracker-${FIRECRACKER}-x86_64.tgz \
    /release.tgz
RUN tar --extract --file /release.tgz --directory /tmp \
    && for program in firecracker jailer; do \
        install -D "/tmp/release-${FIRECRACKER}-x86_64/${program}-${FIRECRACKER}-x86_64" \
            "/programs/${program}" || exit; \
    done

FROM debian:bookworm-slim
# All that crates/image/src/programs.rs would otherwise install at each start of a node.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates debian-archive-keyring e2fsprogs gpg kmod mmdebstrap mount \
        qemu-system-x86 squashfs-tools util-linux xfsprogs \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --no-create-home --shell /usr/sbin/nologin warren \
    && install --directory --owner warren --mode 700 /var/lib/warren
COPY --from=firecracker /programs/ /usr/local/bin/
COPY --from=build /programs/ /usr/local/bin/
COPY LICENSE /usr/share/doc/warren/

# Enough for control. A node must be started as root.
USER 65532
EXPOSE 7420 7421 7422
ENTRYPOINT ["warren"]
CMD ["serve"]
