FROM base
USER root

RUN apt-get -qq update --error-on=any \
 && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
      build-essential nodejs npm pkg-config python3-dev unzip wget yarnpkg \
 && apt-get clean && find /var/lib/apt/lists -type f -delete \
 && ln -s /usr/bin/yarnpkg /usr/local/bin/yarn

# At E2B the user may write under /usr/local, so `npm install --global` needs no sudo.
RUN chown --recursive user /usr/local/bin /usr/local/lib

USER user
