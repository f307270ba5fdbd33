<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" name="FlakyTest" time="0.038" tests="4" errors="0" skipped="0" failures="2">
  <testcase name="passes" classname="FlakyTest" time="0.002"/>
  <testcase name="flaky" classname="FlakyTest" time="0">
    <flakyFailure message="first try" type="java.lang.AssertionError">
      <stackTrace>java.lang.AssertionError: first try
	at FlakyTest.flaky(FlakyTest.java:4)
</stackTrace>
    </flakyFailure>
    <flakyFailure message="first try" type="java.lang.AssertionError">
      <stackTrace>java.lang.AssertionError: first try
	at FlakyTest.flaky(FlakyTest.java:4)
</stackTrace>
    </flakyFailure>
  </testcase>
</testsuite>