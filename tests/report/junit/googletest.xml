<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="8" failures="2" disabled="1" errors="0" time="0" timestamp="2026-12-25T19:26:05.308" name="AllTests">
  <testsuite name="Ops" tests="5" failures="2" disabled="1" skipped="1" errors="0" time="0" timestamp="2026-12-25T19:26:05.308">
    <testcase name="Passes" file="t.cc" line="3" status="run" result="completed" time="0" timestamp="2026-12-25T19:26:05.308" classname="Ops" />
    <testcase name="FailsTwice" file="t.cc" line="4" status="run" result="completed" time="0" timestamp="2026-12-25T19:26:05.308" classname="Ops">
      <failure message="t.cc:4&#x0A;Expected equality of these values:&#x0A;  1&#x0A;  2" type=""><![CDATA[t.cc:4
Expected equality of these values:
  1
  2]]></failure>
      <failure message="t.cc:4&#x0A;Expected equality of these values:&#x0A;  3&#x0A;  4" type=""><![CDATA[t.cc:4
Expected equality of these values:
  3
  4]]></failure>
    </testcase>
    <testcase name="Skips" file="t.cc" line="5" status="run" result="skipped" time="0" timestamp="2026-12-25T19:26:05.308" classname="Ops">
      <skipped message="t.cc:5&#x0A;no chip"><![CDATA[t.cc:5
no chip]]></skipped>
    </testcase>
    <testcase name="FailsThenSkips" file="t.cc" line="6" status="run" result="completed" time="0" timestamp="2026-12-25T19:26:05.308" classname="Ops">
      <failure message="t.cc:6&#x0A;Value of: false&#x0A;  Actual: false&#x0A;Expected: true" type=""><![CDATA[t.cc:6
Value of: false
  Actual: false
Expected: true]]></failure>
      <skipped message="t.cc:6&#x0A;"><![CDATA[t.cc:6
]]></skipped>
    </testcase>
    <testcase name="DISABLED_Off" file="t.cc" line="7" status="notrun" result="suppressed" time="0" timestamp="1970-01-01T00:00:00.000" classname="Ops" />
  </testsuite>
  <testsuite name="BadSetUp" tests="1" failures="0" disabled="0" skipped="1" errors="0" time="0" timestamp="2026-12-25T19:26:05.308">
    <testcase name="One" file="t.cc" line="9" status="run" result="skipped" time="0" timestamp="1970-01-01T00:00:00.000" classname="BadSetUp">
      <skipped message="t.cc:9&#x0A;"><![CDATA[t.cc:9
]]></skipped>
    </testcase>
  </testsuite>
  <testsuite name="BadTearDown" tests="1" failures="0" disabled="0" skipped="0" errors="0" time="0" timestamp="2026-12-25T19:26:05.308">
    <testcase name="One" file="t.cc" line="11" status="run" result="completed" time="0" timestamp="2026-12-25T19:26:05.308" classname="BadTearDown" />
  </testsuite>
  <testsuite name="Small/Sizes" tests="1" failures="0" disabled="0" skipped="0" errors="0" time="0" timestamp="2026-12-25T19:26:05.308">
    <testcase name="Fits/0" value_param="1" file="t.cc" line="13" status="run" result="completed" time="0" timestamp="2026-12-25T19:26:05.308" classname="Small/Sizes" />
  </testsuite>
</testsuites>
