<?xml version="1.0" encoding="UTF-8"?>
<!-- With no GPU, compositing only costs time. -->
<channel name="xfwm4" version="1.0">
  <property name="general" type="empty">
    <property name="use_compositing" type="bool" value="false"/>
  </property>
</channel>
