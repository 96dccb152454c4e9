FROM base
USER root

# Debian 12's Docker has no `docker compose` or `docker buildx`. Debian 13's runs on Debian 12.
COPY docker.pref /etc/apt/preferences.d/
RUN sed -n '/-updates /d; s/ bookworm/ trixie/p' /etc/apt/sources.list \
      > /etc/apt/sources.list.d/docker.list \
 && apt-get -qq update --error-on=any \
 && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
      docker.io docker-buildx docker-cli docker-compose jq xz-utils \
 && apt-get clean && find /var/lib/apt/lists -type f -delete \
 && usermod --append --groups docker user

COPY daemon.json /etc/docker/
COPY runc trust.jq /usr/local/lib/warren-docker/
COPY warren-docker /usr/local/bin/

USER user
HEALTHCHECK --start-period=10m --timeout=5m CMD ["docker", "version"]
CMD ["warren-docker"]
