<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="8" name="AllTests">
  <testsuite name="Ops" tests="1">
    <testcase name="Passes" file="t.cc" line="3" />
  </testsuite>
  <testsuite name="BadSetUp" tests="0">
  </testsuite>
  <testsuite name="BadTearDown" tests="0">
  </testsuite>
  <testsuite name="Small/Sizes" tests="0">
  </testsuite>
</testsuites>
