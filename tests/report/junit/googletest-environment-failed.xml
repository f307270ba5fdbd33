<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="1" failures="0" disabled="0" errors="0" time="0" timestamp="2026-12-25T19:26:05.327" name="AllTests">
  <testsuite name="Ops" tests="1" failures="0" disabled="0" skipped="0" errors="0" time="0" timestamp="2026-12-25T19:26:05.327">
    <testcase name="Passes" file="t.cc" line="3" status="run" result="completed" time="0" timestamp="2026-12-25T19:26:05.327" classname="Ops" />
  </testsuite>
  <testsuite name="NonTestSuiteFailure" tests="1" failures="1" disabled="0" skipped="0" errors="0" time="0" timestamp="1970-01-01T00:00:00.000">    <testcase name="" status="run" result="completed" classname="" time="0" timestamp="1970-01-01T00:00:00.000">
      <failure message="t.cc:15&#x0A;Failed&#x0A;env down" type=""><![CDATA[t.cc:15
Failed
env down]]></failure>
    </testcase>
  </testsuite>
</testsuites>
