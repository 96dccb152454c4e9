FROM base
USER root

# E2B's desktop SDK runs the programs of the last line.
RUN apt-get -qq update --error-on=any \
 && DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
      xvfb dbus-x11 xfce4-panel xfce4-session xfce4-terminal xfdesktop4 xfwm4 \
      chromium chromium-sandbox nginx-light \
      fonts-droid-fallback fonts-liberation fonts-noto-color-emoji \
      libgtk-3-bin net-tools scrot x11-utils x11-xserver-utils x11vnc xdg-utils xdotool \
# noVNC's package would bring Node and OpenStack's libraries, which its pages do not need.
 && cd /tmp && apt-get -qq download novnc python3-websockify \
 && dpkg --extract novnc_*.deb novnc && mv novnc/usr/share/novnc /opt/noVNC \
 && dpkg --extract python3-websockify_*.deb novnc \
 && mv novnc/usr/lib/python3/dist-packages/websockify /opt/noVNC/utils/ \
 && rm -r novnc ./*.deb && apt-get clean && find /var/lib/apt/lists -type f -delete

COPY bin /usr/local/bin
COPY novnc_proxy /opt/noVNC/utils/
COPY chromium.sh /etc/chromium.d/warren
COPY policy.json /etc/chromium/policies/managed/desktop.json
COPY devtools.conf /etc/nginx/

USER user
ENV DISPLAY=:0 NO_AT_BRIDGE=1
COPY --chown=user xfwm4.xml .config/xfce4/xfconf/xfce-perchannel-xml/
RUN cp /etc/xdg/xfce4/panel/default.xml .config/xfce4/xfconf/xfce-perchannel-xml/xfce4-panel.xml \
 && echo WebBrowser=chromium > .config/xfce4/helpers.rc
HEALTHCHECK --start-period=15m --timeout=15m CMD ["warren-desktop", "--wait"]
CMD ["warren-desktop"]
